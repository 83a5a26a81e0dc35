"""Compiles the real training step for a TPU slice, with no TPU, and estimates what it needs."""

import dataclasses
import re
from typing import Any

import jax
from jax.experimental.pallas import tpu as pltpu

from moe_transformer.config import Experiment
from moe_transformer.distributed.topology import tpu_devices
from moe_transformer.errors import UserError
from moe_transformer.experiments.collectives import collective_bytes
from moe_transformer.models.model import resolve
from moe_transformer.sharding import make_mesh
from moe_transformer.training.trainer import Trainer

RING_BYTES_PER_SECOND = {"v4": 9e10, "v5e": 9e10, "v5p": 1.8e11, "v6e": 1.8e11, "tpu7x": 9e10}
"""What a device sends on one axis of the interconnect, both ways. A tpu7x chip is two devices."""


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


def plan(config: Experiment, topology: str, mesh: str | None = None) -> Plan:
    """`topology` is a slice such as `v5p:4x4x4`. By default all of its devices are `data`."""
    config, chip = resolve(config), topology.partition(":")[0]
    if chip not in RING_BYTES_PER_SECOND:
        raise UserError(
            f"--topology {topology}: the chips are {', '.join(RING_BYTES_PER_SECOND)}, "
            "as in v5p:4x4x4."
        )
    devices = make_mesh(mesh, tpu_devices(topology), whole=True)
    vocab_size = config.data.expected_vocab_size()
    trainer = Trainer(config, vocab_size, devices)
    _, batch, _ = trainer.abstract_arguments()
    with jax.sharding.use_abstract_mesh(devices.abstract_mesh):
        info = pltpu.get_tpu_info()
    needed, moved = _compile(trainer)

    capacity = info.hbm_capacity_bytes * info.num_cores
    train = trainer.train
    forward = trainer.size["flops_per_token"]
    passes = 3 if config.model.remat == "none" else 4
    flops = passes * forward * batch["tokens"].size
    if moved is None:
        return Plan(devices.size, False, needed, capacity, flops, {}, {})
    seconds = {
        "compute": flops / devices.size / (info.bf16_ops_per_second * info.num_cores),
        "memory": 2 * needed * train.accumulate / (info.mem_bw_bytes_per_second * info.num_cores),
        "network": (sum(moved.values()) + moved.get("all-reduce", 0)) / RING_BYTES_PER_SECOND[chip],
    }
    seconds["step"] = max(seconds.values())
    return Plan(devices.size, True, needed, capacity, flops, moved, seconds)


def _compile(trainer: Trainer) -> tuple[int, dict[str, int] | None]:
    """A device's bytes of memory and, if the step fits, of each collective."""
    try:
        program: Any = trainer.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if match := re.search(r"\(([\d.]+)([GT])\) exceeds available HBM", str(error)):
            return round(float(match[1]) * 2 ** {"G": 30, "T": 40}[match[2]]), None
        if "RESOURCE_EXHAUSTED" in str(error):
            raise UserError(f"the step does not fit: {str(error).splitlines()[0]}") from None
        raise
    memory = program.memory_analysis()
    needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return needed, collective_bytes(program.as_text())
