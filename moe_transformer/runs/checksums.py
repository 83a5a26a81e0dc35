"""checksums.json: the size and CRC-32 of each file of a checkpoint's items."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax

from moe_transformer.distributed import cluster

CHECKSUMS_FILE = "checksums.json"
_NOTE = ".checksums"
_PIECE_BYTES = 2**22


def sum_own_files(item: Path) -> None:
    """Notes the checksums of the arrays that this process wrote, for `write_checksums`."""
    own = item / f"ocdbt.process_{jax.process_index()}"
    if own.exists():
        sums = {file.relative_to(item).as_posix(): _checksum(file) for file in files_in(own)}
        (item / f"{jax.process_index()}{_NOTE}").write_text(json.dumps(sums))


def write_checksums(folder: Path) -> None:
    """Joins the processes' notes, and adds the small files that the leader wrote for all."""
    sums: dict[str, list[int]] = {}
    for item in [path for path in folder.iterdir() if path.is_dir()]:
        known: dict[str, list[int]] = {}
        for note in [path for path in item.iterdir() if path.name.endswith(_NOTE)]:
            known |= json.loads(note.read_bytes())
            note.unlink()
        for file in files_in(item):
            name = file.relative_to(item).as_posix()
            known[name] = known.get(name) or _checksum(file)
        sums |= {f"{item.name}/{name}": checksum for name, checksum in known.items()}
    (folder / CHECKSUMS_FILE).write_text(json.dumps(sums, indent=1, sort_keys=True))


def find_damage(folder: Path, item: str) -> str | None:
    """What is wrong with the item's files. The processes of a cluster share them, and all agree.

    A checkpoint of release 1 has no checksums, and passes.
    """
    with cluster.together():
        fault = _own_damage(folder, item)
    return next(filter(None, cluster.gather(fault)), None)


def is_listed(folder: Path, item: str) -> bool:
    path = folder / CHECKSUMS_FILE
    return path.exists() and f'"{item}/'.encode() in path.read_bytes()


def files_in(folder: Path) -> Iterator[Path]:
    """A bucket's path has no `rglob`."""
    for path in folder.iterdir():
        yield from files_in(path) if path.is_dir() else [path]


def _own_damage(folder: Path, item: str) -> str | None:
    if not (folder / CHECKSUMS_FILE).exists():
        return None
    try:
        sums = dict(json.loads((folder / CHECKSUMS_FILE).read_bytes()))
    except (ValueError, TypeError):
        return f"{CHECKSUMS_FILE} is damaged"
    names = [name for name in sums if name.startswith(f"{item}/")]
    for name in names[jax.process_index() :: cluster.size()]:
        if not (folder / name).exists():
            return f"{name} is missing"
        if _checksum(folder / name) != sums[name]:
            return f"{name} does not match its checksum"
    return None


def _checksum(file: Path) -> list[int]:
    size = crc = 0
    with file.open("rb") as reading:
        while piece := reading.read(_PIECE_BYTES):
            size, crc = size + len(piece), zlib.crc32(piece, crc)
    return [size, crc]
