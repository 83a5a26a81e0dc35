"""Files that are whole or absent, and the cache that is made of them."""

import hashlib
import logging
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock
import numpy as np

from moe_transformer.caches import cache_folder
from moe_transformer.errors import UserError

_log = logging.getLogger(__name__)

_FORMAT = 1
"""Raise it when the same key would give other bytes: a new layout, sample or training option."""
_SEAL = b"\xffmoe-transformer cache entry\xff"


def in_bucket(path: Path) -> bool:
    return str(path).startswith("gs://")


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    if in_bucket(path):  # An object appears only once its upload is whole.
        path.write_bytes(b"".join(chunks))
        return
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cached(kind: str, key: tuple[object, ...], build: Callable[[], Iterable[bytes]]) -> np.ndarray:
    """The bytes that `build` gives, memory-mapped. It runs only if `key` is new."""
    folder, digest = cache_folder(), hashlib.sha256(repr((_FORMAT, key)).encode()).hexdigest()
    path = folder / f"{kind}-{digest[:32]}"
    try:
        if not _is_whole(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{path}.lock"):
                if not _is_whole(path):  # Another process may have built it while this one waited.
                    _build(path, build())
        return np.asarray(np.memmap(path, np.uint8, "r"))[: -len(_footer(0))]
    except OSError as error:
        raise UserError(
            f"the data cache {folder} cannot be used: {error.strerror or error}. "
            "Set MOE_CACHE_DIR to a writable folder with free space."
        ) from None


def _build(path: Path, chunks: Iterable[bytes]) -> None:
    leftovers = list(path.parent.glob(f"{path.name}*.partial"))
    if leftovers or path.exists():
        _log.warning("The cache entry %s is incomplete, so it is being made again.", path)
    for leftover in leftovers:
        leftover.unlink()
    write_atomically(path, _with_footer(chunks))


def _footer(size: int) -> bytes:
    """Shows up an entry that was cut short after it was written, as by an interrupted copy."""
    return _SEAL + size.to_bytes(8, "little")


def _with_footer(chunks: Iterable[bytes]) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        size += len(chunk)
        yield chunk
    yield _footer(size)


def _is_whole(path: Path) -> bool:
    size = path.stat().st_size - len(_footer(0)) if path.exists() else -1
    if size < 0:
        return False
    with path.open("rb") as file:
        file.seek(size)
        return file.read() == _footer(size)
