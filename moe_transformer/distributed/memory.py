"""Refuses arrays that cannot fit this machine, before any of them is made."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

from moe_transformer.core.errors import UserError
from moe_transformer.core.sharding import HOST_MEMORY

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def require_memory(what: str, layout: Any) -> None:
    """`layout` is a tree of sharded `jax.ShapeDtypeStruct`s. Activations would come on top."""
    leaves = jax.tree.leaves(layout)
    devices = leaves[0].sharding.addressable_devices
    device, on_host, on_device = next(iter(devices)), 0, 0
    for a in leaves:
        size = math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize
        if device.platform == "cpu" or a.sharding.memory_kind == HOST_MEMORY:
            on_host += size * len(devices)
        else:
            on_device += size
    for needed, capacity, where in (
        (on_host, host_bytes(), "this machine"),
        (on_device, (device.memory_stats() or {}).get("bytes_limit", math.inf), "each device"),
    ):
        if needed > capacity:
            raise UserError(
                f"{what} take {needed / 2**30:,.1f} GiB on {where}, which has "
                f"{capacity / 2**30:,.1f} GiB. Use a smaller model, or shard it over more devices, "
                "as with --mesh fsdp=N or expert=N."
            )


def host_bytes() -> int:
    """The machine's memory, or less under the limit of a container or a Slurm job."""
    limits = [file.read_text().strip() for file in _limit_files() if file.exists()]
    return min([psutil.virtual_memory().total, *(int(text) for text in limits if text != "max")])


def _limit_files() -> Iterator[Path]:
    """Those of this process's control group and of each above it, in cgroup v2 and v1."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            if not controllers:
                yield _CGROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUPS / "memory" / folder / "memory.limit_in_bytes"
