"""`moe plan`."""

import dataclasses
import json
import os
from typing import Annotated

import typer

from moe_transformer.cli import options


def command(
    hparams: Annotated[str, typer.Option(metavar="NAME", help="See `moe list hparams`.")],
    topology: Annotated[str, typer.Option(metavar="SLICE", help="Such as v5p:4x4x4 or v5e:2x4.")],
    mesh: options.Mesh = None,
    settings: options.Settings = None,
    as_json: options.Json = False,
    user_dir: options.UserDir = None,
) -> None:
    """Say whether a set fits a TPU slice, by compiling its training step. It needs no TPU."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Or else JAX would look for a real TPU.

    from moe_transformer import config as configs
    from moe_transformer.experiments import plan

    config = configs.hparams(hparams).override(configs.parse_assignments(settings or ()))
    result = plan(config, topology, mesh)
    if as_json:
        print(json.dumps(dataclasses.asdict(result)))
        return
    used, capacity = result.bytes_per_device / 2**30, result.capacity_bytes / 2**30
    print(f"{'fits' if result.fits else 'DOES NOT FIT'} on {result.devices} devices of {topology}")
    print(f"{'memory per device':28}{used:,.2f} of {capacity:,.1f} GiB")
    print(f"{'FLOPs per step':28}{result.flops_per_step:.3g}")
    for kind, size in result.collective_bytes.items():
        print(f"{kind:28}{size / 2**30:,.3f} GiB per device and step")
    for name, seconds in result.estimated_seconds.items():
        print(f"{f'{name} time':28}{seconds:.3g} s (roofline estimate)")
