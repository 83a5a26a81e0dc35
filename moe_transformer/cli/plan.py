"""`moe plan`."""

import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from moe_transformer.cli import options

if TYPE_CHECKING:
    from moe_transformer.experiments import Plan

_JAX_SHARE = 0.75  # Of a GPU's memory, what JAX takes by default.


def command(
    hparams: Annotated[str, typer.Option(metavar="NAME", help="See `moe list hparams`.")],
    topology: Annotated[
        str,
        typer.Option(
            metavar="CLUSTER", help="Such as h100:8, a100:4x8 (hosts x cards) or v5p:4x4x4."
        ),
    ],
    mesh: Annotated[
        str | None,
        typer.Option(metavar="AXES", help="Such as fsdp=4,expert=8. By default one is proposed."),
    ] = None,
    tokens: Annotated[
        float | None, typer.Option(metavar="N", help="Give the days for this many, such as 1e11.")
    ] = None,
    utilisation: Annotated[float, typer.Option(help="The MFU that the days assume.")] = 0.4,
    quick: Annotated[
        bool, typer.Option("--quick", help="Estimate from shapes, and compile nothing.")
    ] = False,
    settings: options.Settings = None,
    scale: options.Scale = None,
    as_json: options.Json = False,
    user_dir: options.UserDir = None,
) -> None:
    """Say whether and how a set fits a cluster of GPUs or TPUs. It needs neither."""
    import jax

    jax.config.update("jax_platforms", "cpu")  # Or else JAX would look for the real devices.

    from moe_transformer.cli.configuring import configured
    from moe_transformer.core import config as configs
    from moe_transformer.experiments import plan
    from moe_transformer.models.switches import require_switches

    changes = configs.parse_assignments(settings or ())
    require_switches(config := configured(hparams, changes, scale))
    result = plan(
        config, topology, mesh, tokens=tokens, utilisation=utilisation, quick=quick, keep=changes
    )
    if as_json:
        print(json.dumps(dataclasses.asdict(result)))
        return
    print(f"{'fits' if result.fits else 'DOES NOT FIT'} on {result.devices} devices of {topology}")
    for name, value in _rows(result, topology):
        print(f"{name:22}{value}")


def _rows(plan: "Plan", topology: str) -> Iterator[tuple[str, str]]:
    from moe_transformer.distributed.topology import Topology

    def gib(size: int) -> str:
        return f"{size / 2**30:,.2f} GiB"

    sets = f"--set train.accumulate={plan.accumulate} --set model.remat={plan.remat}"
    yield "train with" if plan.fits else "tried", f"--mesh {plan.mesh} {sets}"
    chip = Topology.parse(topology).chip
    if plan.fits and chip.platform == "gpu" and plan.bytes_per_device > _JAX_SHARE * chip.memory:
        yield "and", f"XLA_PYTHON_CLIENT_MEM_FRACTION={plan.capacity_bytes / chip.memory:.2}"
    yield "memory per device", gib(plan.capacity_bytes)
    if plan.compiled:
        yield "needs, by compiler", gib(plan.bytes_per_device)
    yield "needs, from shapes", gib(sum(plan.estimated_bytes.values()))
    yield from ((f"  {part}", gib(size)) for part, size in plan.estimated_bytes.items())
    if plan.host_bytes_per_device:
        yield "in host memory", f"{gib(plan.host_bytes_per_device)} per device"
    if plan.bubble:
        yield "bubble", f"{plan.bubble:.1%} of the stages' time"
    yield "FLOPs per step", f"{plan.flops_per_step:.3g}"
    for kind, size in plan.collective_bytes.items():
        yield kind, f"{gib(size)} per device and step"
    for name, seconds in plan.estimated_seconds.items():
        yield f"{name} time", f"{seconds:.3g} s (roofline estimate)"
    if plan.days:
        yield "days", f"{plan.days:,.3g}, if MFU is {plan.utilisation:.0%}"
