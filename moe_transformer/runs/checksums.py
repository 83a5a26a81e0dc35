"""checksums.json: the size and CRC-32 of each file of a checkpoint's items."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from moe_transformer.distributed import cluster
from moe_transformer.storage.checksums import size_and_crc
from moe_transformer.storage.listings import files_in
from moe_transformer.storage.paths import run_path

CHECKSUMS_FILE = "checksums.json"
_NOTE = ".checksums"


def sum_own_files(item: Path) -> None:
    """Notes the checksums of the arrays that this process wrote, for `write_checksums`."""
    item = run_path(item)  # Orbax gives its own kind of path.
    own = item / f"ocdbt.process_{jax.process_index()}"
    if own.exists():
        sums = {file.relative_to(item).as_posix(): size_and_crc(file) for file in files_in(own)}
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
            known[name] = known.get(name) or size_and_crc(file)
        sums |= {f"{item.name}/{name}": checksum for name, checksum in known.items()}
    (folder / CHECKSUMS_FILE).write_text(json.dumps(sums, indent=1, sort_keys=True))


def find_damage(folder: Path, item: str) -> str | None:
    """What is wrong with the item's files. The processes of a cluster share them, and all agree.

    A checkpoint that has no checksums passes.
    """
    with cluster.together():
        fault = _own_damage(folder, item)
    return next(filter(None, cluster.gather(fault)), None)


def is_listed(folder: Path, item: str) -> bool:
    path = folder / CHECKSUMS_FILE
    return path.exists() and f'"{item}/'.encode() in path.read_bytes()


def _own_damage(folder: Path, item: str) -> str | None:
    if not (folder / CHECKSUMS_FILE).exists():
        return None
    try:
        sums = dict(json.loads((folder / CHECKSUMS_FILE).read_bytes()))
    except (ValueError, TypeError):
        return f"{CHECKSUMS_FILE} is damaged"
    names = [name for name in sums if name.startswith(f"{item}/")]

    def damage_of(name: str) -> str | None:
        if not (folder / name).exists():
            return f"{name} is missing"
        if size_and_crc(folder / name) != sums[name]:
            return f"{name} does not match its checksum"
        return None

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        faults = pool.map(damage_of, names[jax.process_index() :: cluster.size()])
        return next(filter(None, faults), None)
