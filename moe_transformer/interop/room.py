"""Whether a conversion will fit the machine's memory and disks."""

import collections
import shutil
from collections.abc import Mapping
from pathlib import Path

from moe_transformer.core.errors import UserError
from moe_transformer.distributed.memory import host_bytes
from moe_transformer.runs.deferred import Deferred
from moe_transformer.storage.paths import is_remote


def require_room(weights: Mapping[str, Deferred], disks: Mapping[Path, int]) -> None:
    """`disks` has the bytes that each folder will gain."""
    layers: collections.Counter[str] = collections.Counter()
    for path, array in weights.items():
        layers["/".join(path.split("/")[:2])] += array.nbytes
    layer, size = layers.most_common(1)[0]
    if (needed := 2**30 + 2 * size) > (present := host_bytes()):
        raise UserError(
            f"converting {layer} may take {_gib(needed)} of memory, and this machine has "
            f"{_gib(present)}."
        )
    by_device: collections.Counter[int] = collections.Counter()
    for folder, more in disks.items():
        if not is_remote(folder):
            there = next(path for path in (folder, *folder.absolute().parents) if path.exists())
            by_device[device := there.stat().st_dev] += more
            if by_device[device] > (free := shutil.disk_usage(there).free):
                raise UserError(
                    f"this needs {_gib(by_device[device])} on the disk of {folder}, which has "
                    f"{_gib(free)} free."
                )


def total_bytes(arrays: Mapping[str, Deferred]) -> int:
    return sum(array.nbytes for array in arrays.values())


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
