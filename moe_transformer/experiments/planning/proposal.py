"""Searches for the mesh, the gradient accumulation and the remat of a step that fits."""

import itertools
import math
from collections.abc import Collection, Iterator

from moe_transformer.core import sharding
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import demands
from moe_transformer.distributed.topology import Topology
from moe_transformer.experiments.planning.estimates import Estimator, Setup
from moe_transformer.training.trainer import Trainer

ERROR = 0.25
"""The most by which an estimate of memory is taken to be low."""
_EFFICIENCY = 0.5  # Of the peak rate. It weighs compute against traffic.


def proposals(
    trainer: Trainer,
    topology: Topology,
    estimator: Estimator,
    capacity: int,
    keep: Collection[str],
    unit: int,
) -> list[Setup]:
    """Best first: the fastest that fit, and then the smallest. A risk doubles the cost.

    A micro-batch must divide `unit` rows.
    """
    train, model = trainer.train, trainer.config.model
    accumulations = (
        [train.accumulate]
        if "train.accumulate" in keep
        else [train.batch_size // rows for rows in reversed(_divisors(unit))]
    )
    remats = [model.remat] if "model.remat" in keep else ["none", "dots", "full"]
    options = itertools.product(_meshes(trainer, topology), accumulations, remats)
    setups = [Setup(*option) for option in options]
    setups = [s for s in setups if train.batch_size % (s.accumulate * s.shards("batch")) == 0]
    if not setups:
        raise UserError(
            f"no mesh of {topology.devices} devices divides this model and train.batch_size="
            f"{train.batch_size}. Use a batch of a multiple of {topology.devices}."
        )

    def rank(setup: Setup) -> tuple[float, float]:
        share = sum(estimator.memory(setup).values()) / capacity
        excess, is_tight = max(math.ceil(50 * (share - 1)), 0), share > 1 - ERROR
        rate = _EFFICIENCY * trainer.peak_flops * topology.devices
        slow = sharding.across_islands(setup.mesh, topology.devices // topology.island)
        # Along `context`, attention is not fused, and on a GPU it waits for the host.
        is_doubtful = slow["expert"] * slow["tensor"] * setup.mesh["context"] > 1
        return excess, estimator.cost(setup, rate) * (1 + is_doubtful) * (1 + is_tight)

    return sorted(setups, key=rank)


def _meshes(trainer: Trainer, topology: Topology) -> Iterator[dict[str, int]]:
    """Those that divide the weights and the length. Stages lie only across the slow links."""
    needs = {(size, axis) for _, size, axis in demands(trainer.abstract_model) if axis}
    needs.add((trainer.train.seq_len, "length"))
    devices, limits = topology.devices, {}
    for name in (name for name in sharding.MESH_AXES if name != "data"):
        sizes = [size for size, axis in needs if name in sharding.RULES[axis]]
        limits[name] = math.gcd(devices, *sizes) if sizes else 1
    limits["stage"] = math.gcd(limits["stage"], devices // topology.island)
    for own in itertools.product(*map(_divisors, limits.values())):
        if devices % math.prod(own) == 0:
            yield {"data": devices // math.prod(own), **dict(zip(limits, own, strict=True))}


def _divisors(n: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})
