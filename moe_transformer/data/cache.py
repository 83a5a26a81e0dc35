"""Files that are whole or absent, and the cache that is made of them."""

import logging
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np

from moe_transformer.core.caches import cache_folder
from moe_transformer.core.errors import UserError
from moe_transformer.data.provenance import CODE_VERSION, digest
from moe_transformer.storage.writing import write_atomically

_log = logging.getLogger(__name__)

_SEAL = b"\xffmoe-transformer cache entry\xff"
_BLOCK_BYTES = 2**16

Key = tuple[object, ...] | None
"""All that an entry follows from, besides our code. It is None if a plug-in's code makes it."""


def entry_path(kind: str, key: Key) -> Path:
    """Returns where the cache keeps what this version of our code makes from `key`."""
    return cache_folder() / f"{kind}-{digest([CODE_VERSION, key])[:32]}"


class Cached:
    """An array of what `build` gives, memory-mapped. `build` runs only if `key` is new.

    Each block is checked against its CRC-32 when it is first read, so a start costs no pass over
    the file. A damaged entry is built again. With no key it is built each time, in a file that
    has no name and so goes with the process.
    """

    def __init__(
        self,
        kind: str,
        key: Key,
        build: Callable[[], Iterable[bytes]],
        dtype: Any = np.uint8,
    ) -> None:
        self._path, self._build, self._is_kept = entry_path(kind, key), build, key is not None
        self._dtype = np.dtype(dtype)
        self._checked: set[int] = set()
        self._open(self._map)

    def __len__(self) -> int:
        return len(self._bytes) // self._dtype.itemsize

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        each = _BLOCK_BYTES // self._dtype.itemsize
        if isinstance(index, slice):
            start, stop, _ = index.indices(len(self))
            blocks: Any = range(start // each, -(-stop // each))
        else:
            blocks = np.unique(index // each).tolist()
        if not self._are_intact(blocks):
            self._open(lambda: self._map() and self._are_intact(blocks))
        return self._bytes.view(self._dtype)[index]

    def _open(self, is_usable: Callable[[], bool]) -> None:
        try:
            if not self._is_kept:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryFile(dir=self._path.parent) as file:
                    file.writelines(_with_footer(self._build()))
                    file.flush()
                    self._map_file(file)
            elif not is_usable():
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(f"{self._path}.lock"):
                    if not is_usable():  # Another process may have built it while this one waited.
                        self._write()
                        self._map()
        except OSError as error:
            raise UserError(
                f"the data cache {self._path.parent} cannot be used: {error.strerror or error}. "
                "Set MOE_CACHE_DIR to a writable folder with free space."
            ) from None

    def _map(self) -> bool:
        """Whether the file is there, and as long as its footer says."""
        if not self._path.exists() or self._path.stat().st_size < len(_SEAL) + 8:
            return False
        return self._map_file(self._path)

    def _map_file(self, file: Path | IO[bytes]) -> bool:
        stored = np.asarray(np.memmap(file, np.uint8, "r"))
        footer = stored[-len(_SEAL) - 8 :].tobytes()
        size = int.from_bytes(footer[-8:], "little")
        end = size + 4 * -(-size // _BLOCK_BYTES)
        if not footer.startswith(_SEAL) or end + len(footer) != len(stored):
            return False
        self._bytes, self._sums, self._checked = stored[:size], stored[size:end].view("<u4"), set()
        return True

    def _are_intact(self, blocks: Iterable[int]) -> bool:
        for block in set(blocks) - self._checked:
            if (
                zlib.crc32(self._bytes[block * _BLOCK_BYTES :][:_BLOCK_BYTES].data)
                != self._sums[block]
            ):
                return False
            self._checked.add(block)
        return True

    def _write(self) -> None:
        leftovers = list(self._path.parent.glob(f"{self._path.name}*.partial"))
        if leftovers or self._path.exists():
            _log.warning(
                "The cache entry %s is incomplete or damaged: making it again.", self._path
            )
        for leftover in leftovers:
            leftover.unlink()
        write_atomically(self._path, _with_footer(self._build()))


def _with_footer(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The bytes, each block's CRC-32, a seal, and their size."""
    sums, size = list[int](), 0
    for chunk in chunks:
        yield chunk
        rest = memoryview(chunk)
        while rest:
            room = _BLOCK_BYTES - size % _BLOCK_BYTES
            sums.append(zlib.crc32(rest[:room], sums.pop() if room < _BLOCK_BYTES else 0))
            size, rest = size + len(rest[:room]), rest[room:]
    yield np.array(sums, "<u4").tobytes() + _SEAL + size.to_bytes(8, "little")
