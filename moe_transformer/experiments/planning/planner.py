"""Plans a training step for a cluster that is not attached: from shapes, and by its compiler."""

import collections
import dataclasses
import logging
import math
import re
from collections.abc import Collection
from typing import Any

import jax

from moe_transformer.core import sharding
from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.ramp import Ramp
from moe_transformer.distributed.topology import Topology
from moe_transformer.experiments.planning.estimates import Estimator, Setup
from moe_transformer.experiments.planning.hlo import collective_bytes
from moe_transformer.experiments.planning.proposal import proposals
from moe_transformer.models import abstract_model
from moe_transformer.models.model import resolve
from moe_transformer.training.trainer import Trainer, require_mesh_fit

_log = logging.getLogger(__name__)
GPU_SHARE = 0.9
"""Of a GPU's memory, the most to give XLA. CUDA and NCCL need the rest."""
_ATTEMPTS = 3


@dataclasses.dataclass(frozen=True)
class Plan:
    """For one optimizer step. docs/scaling.md says how each figure is found."""

    devices: int
    fits: bool
    bytes_per_device: int
    capacity_bytes: int
    flops_per_step: int
    collective_bytes: dict[str, int]
    """For each device, by kind. This and the times are empty if the step does not fit."""
    estimated_seconds: dict[str, float]
    """What `compute`, `memory` and `network` would each take alone. `step` is the largest."""
    mesh: str = ""
    accumulate: int = 1
    remat: str = "none"
    bubble: float = 0.0
    """The share of a pipeline's time in which a stage has no micro-batch."""
    compiled: bool = True
    """Whether the memory and the collectives are the compiler's figures, or are from shapes."""
    estimated_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    """From shapes: a device's `weights`, `gradients`, `optimizer` and `activations`."""
    host_bytes_per_device: int = 0
    """What `train.offload` keeps in host memory."""
    utilisation: float = 0.4
    days: float | None = None
    """To train on the given tokens, if the model's FLOPs reach `utilisation` of the peak."""


def plan(
    config: Experiment,
    topology: str,
    mesh: str | None = None,
    *,
    tokens: float | None = None,
    utilisation: float = 0.4,
    quick: bool = False,
    keep: Collection[str] = (),
) -> Plan:
    """`topology` is GPUs such as `h100:4x8`, or a TPU slice such as `v5p:4x4x4`.

    With no `mesh` it proposes one, and `train.accumulate` and `model.remat` unless they are in
    `keep`. `quick` compiles nothing.
    """
    if tokens is not None and not 0 < tokens < math.inf:
        raise UserError(f"--tokens {tokens}: give a positive number, such as 1e11.")
    if not 0 < utilisation <= 1:
        raise UserError(f"--utilisation {utilisation} is a share of the peak: above 0, up to 1.")
    config, cluster = resolve(config), Topology.parse(topology)
    # Of a ramp, the largest batch is planned.
    batches, first = Ramp(config.train).sizes.values(), config.train.batch_size
    last = {
        "batch_size": max(batches),
        "accumulate": config.train.accumulate * max(batches) // first,
    }
    config = config.override({"train": last | {"batch_ramp": "{}"}})
    chip, device = cluster.chip, sharding.Device(cluster.chip.platform, cluster.chip.kind)
    capacity = round(chip.memory * (GPU_SHARE if chip.platform == "gpu" else 1))
    alone: Any = sharding.abstract_mesh({}, device)
    sizes = sharding.mesh_sizes(mesh, cluster.devices, whole=True)
    model = abstract_model(
        config, vocab_size := config.data.expected_vocab_size(), (), sizes["stage"]
    )
    trainer = Trainer(config, vocab_size, alone, model=model)
    estimator = Estimator(trainer, cluster)
    if mesh:
        require_mesh_fit(config, trainer.abstract_model, sharding.abstract_mesh(sizes, device))  # type: ignore[arg-type]
        setups = [Setup(sizes, config.train.accumulate, config.model.remat)]
    else:
        setups = proposals(trainer, cluster, estimator, capacity, keep, math.gcd(*batches))
    if not quick and (missing := cluster.missing_compiler()):
        _log.info(f"estimating from shapes, as --quick does. The compiler needs {missing}.")
        quick = True

    for attempt in range(_ATTEMPTS):
        estimated = estimator.memory(setup := setups[0])
        needed, moved = sum(estimated.values()), _by_kind(estimator, setup)
        if quick:
            break
        shapes, (needed, moved) = needed, _compile(config, cluster, setup)
        # If the compiler needs more, try the best setup that would fit with the same error.
        setups = [
            s for s in setups if sum(estimator.memory(s).values()) * needed / shapes <= capacity
        ]
        if needed <= capacity or not setups or attempt == _ATTEMPTS - 1:
            break

    peak, forward = trainer.peak_flops * cluster.devices, estimator.forward_flops
    flops = (setup.passes + 1) * forward * estimator.tokens
    seconds = {
        "compute": flops * estimator.stretch(setup) / peak,
        "memory": 2 * needed * setup.accumulate / chip.bandwidth,
        "network": estimator.network_seconds(setup),
    }
    fits = needed <= capacity
    return Plan(
        *(cluster.devices, fits, needed, capacity, flops),
        collective_bytes=moved if fits else {},
        estimated_seconds=seconds | {"step": max(seconds.values())} if fits else {},
        mesh=sharding.mesh_text(setup.mesh),
        accumulate=setup.accumulate * first // max(batches),
        remat=setup.remat,
        bubble=setup.bubble,
        compiled=not quick,
        estimated_bytes=estimated,
        host_bytes_per_device=estimator.host_memory(setup),
        utilisation=utilisation,
        days=tokens and 3 * forward * tokens / (peak * utilisation) / 86400,
    )


def _by_kind(estimator: Estimator, setup: Setup) -> dict[str, int]:
    totals: collections.Counter[str] = collections.Counter()
    for (_, kind), size in estimator.traffic(setup).items():
        totals[kind] += round(size)
    return dict(sorted((+totals).items()))


def _compile(config: Experiment, cluster: Topology, setup: Setup) -> tuple[int, dict[str, int]]:
    """A device's bytes of memory and, if the compiler has room, of each collective."""
    changes: dict[str, Any] = {"train.accumulate": setup.accumulate, "model.remat": setup.remat}
    if cluster.chip.platform == "gpu" and config.attention.mode == "fused":
        changes["attention.mode"] = "blockwise"  # cuDNN compiles only on a GPU.
    mesh = sharding.make_mesh(
        text := sharding.mesh_text(setup.mesh), cluster.compile_only_devices()
    )
    _log.info(f"compiling a step for --mesh {text}. It takes a minute or more.")
    trainer = Trainer(config.override(changes), config.data.expected_vocab_size(), mesh)
    try:
        program: Any = trainer.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if match := re.search(r"\(([\d.]+)([GT])\) exceeds available HBM", str(error)):
            needed = round(float(match[1]) * 2 ** {"G": 30, "T": 40}[match[2]])
            return max(needed, cluster.chip.memory + 1), {}
        if "RESOURCE_EXHAUSTED" in str(error):
            raise UserError(f"the step does not fit: {str(error).splitlines()[0]}") from None
        raise
    memory = program.memory_analysis()
    needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return needed, collective_bytes(program.as_text())
