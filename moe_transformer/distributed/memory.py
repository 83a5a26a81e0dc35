"""Refuses arrays that cannot fit this machine, before any of them is made."""

import math
from pathlib import Path
from typing import Any

import jax
import psutil

from moe_transformer.errors import UserError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def require_memory(what: str, layout: Any) -> None:
    """`layout` is a tree of sharded `jax.ShapeDtypeStruct`s. Activations would come on top."""
    leaves = jax.tree.leaves(layout)
    needed = sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in leaves)
    devices = leaves[0].sharding.addressable_devices
    if (device := next(iter(devices))).platform == "cpu":
        needed, capacity, where = needed * len(devices), host_bytes(), "this machine"
    else:
        capacity, where = (device.memory_stats() or {}).get("bytes_limit", math.inf), "each device"
    if needed > capacity:
        raise UserError(
            f"{what} take {needed / 2**30:,.1f} GiB on {where}, which has "
            f"{capacity / 2**30:,.1f} GiB. Use a smaller model, or shard it over more devices, "
            "as with --mesh fsdp=N or expert=N."
        )


def host_bytes() -> float:
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(psutil.virtual_memory().total, math.inf if limit == "max" else int(limit))
