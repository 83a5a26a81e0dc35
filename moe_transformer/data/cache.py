"""The cache: a folder of shards, each named by the digest of all that it follows from."""

import contextlib
import itertools
import logging
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import numpy.typing as npt

from moe_transformer.core.caches import cache_folder
from moe_transformer.core.errors import UserError
from moe_transformer.data.provenance import CODE_VERSION, Key, digest
from moe_transformer.data.shards.files import END_DTYPE, ShardBuilder
from moe_transformer.storage.checksums import (
    BLOCK_BYTES,
    Damaged,
    block_crcs,
    crc_span,
    require_intact,
    whole_blocks,
)
from moe_transformer.storage.locks import locked
from moe_transformer.storage.writing import write_atomically

_log = logging.getLogger(__name__)
_SUFFIXES = ".tokens", ".crc", ".ends", ".ends.crc"


def _entry_path(kind: str, key: Key, suffix: str) -> Path:
    return cache_folder() / "shards" / f"{kind}-{digest([CODE_VERSION, key])[:32]}{suffix}"


class _CheckedArray:
    """A memory-mapped file, which outlives a deletion of the cache."""

    def __init__(self, files: Iterator[IO[bytes]], dtype: np.dtype) -> None:
        """It reads and closes the next two files: the array, and its CRCs."""
        with next(files) as file, next(files) as crc_file:
            size, self._crcs = os.fstat(file.fileno()).st_size, crc_file.read()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""
        if len(self._crcs) != crc_span(0, size).stop or size % dtype.itemsize:
            raise Damaged
        self._bytes, self._array = memoryview(mapped), np.frombuffer(mapped, dtype)
        self._is_checked = bytearray(-(-size // BLOCK_BYTES))
        self.size = len(self._array)

    def read(self, start: int, stop: int) -> np.ndarray:
        first, end = start * self._array.itemsize, stop * self._array.itemsize
        blocks = slice(first // BLOCK_BYTES, -(-end // BLOCK_BYTES))
        if 0 in (flags := self._is_checked[blocks]):
            require_intact(self._bytes[whole_blocks(first, end)], self._crcs[crc_span(first, end)])
            self._is_checked[blocks] = b"\1" * len(flags)
        return self._array[start:stop]


class CachedShard:
    """The records that `build` gives, each an array of `dtype`. It runs only if `key` is new.

    Each block is checked when it is first read, so a start costs no pass over the files. A damaged
    entry is built again. With no key it is built each time, in files that go with the process.
    """

    def __init__(
        self,
        kind: str,
        key: Key,
        build: Callable[[], Iterable[np.ndarray]],
        dtype: npt.DTypeLike = np.uint8,
    ) -> None:
        self.path, self._is_kept = _entry_path(kind, key, ".tokens"), key is not None
        self._build, self._dtype = build, np.dtype(dtype)
        self._open(check=lambda: None)

    def __len__(self) -> int:
        return self._ends.size

    @property
    def tokens(self) -> int:
        return self._values.size

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns these places of all the records, end to end."""
        return self._repairing(lambda: self._values.read(start, stop))

    def records(self, first: int, count: int) -> list[np.ndarray]:
        """Returns `count` consecutive records, which are read-only."""
        ends = self._repairing(lambda: self._ends.read(max(first - 1, 0), first + count))
        edges = ends.tolist() if first else [0, *ends.tolist()]
        values = self.read(edges[0], edges[-1])
        return [values[a - edges[0] : b - edges[0]] for a, b in itertools.pairwise(edges)]

    def _repairing(self, read: Callable[[], np.ndarray]) -> np.ndarray:
        try:
            return read()
        except Damaged:
            self._open(check=read)
            return read()

    def _open(self, check: Callable[[], object]) -> None:
        """Maps the stored files if they are whole and pass `check`, and else new ones."""
        try:
            if self._is_kept and self._map_stored(check):
                return
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not self._is_kept:
                self._map(map(self._nameless_file, self._contents()))
                return
            with locked(self.path.with_suffix(".lock")):
                if not self._map_stored(check):  # Another process may have built it meanwhile.
                    self._write()
                    self._map(self._stored_files())
        except OSError as error:
            raise UserError(
                f"the data cache {cache_folder()} cannot be used: {error.strerror or error}. "
                "Set MOE_CACHE_DIR to a writable folder with free space."
            ) from None

    def _map(self, files: Iterator[IO[bytes]]) -> None:
        values, ends = _CheckedArray(files, self._dtype), _CheckedArray(files, END_DTYPE)
        if not ends.size or ends.read(ends.size - 1, ends.size)[0] != values.size:
            raise Damaged
        self._values, self._ends = values, ends

    def _map_stored(self, check: Callable[[], object]) -> bool:
        with contextlib.suppress(FileNotFoundError, Damaged):
            self._map(self._stored_files())
            check()
            return True
        return False

    def _stored_files(self) -> Iterator[IO[bytes]]:
        return (self.path.with_suffix(suffix).open("rb") for suffix in _SUFFIXES)

    def _write(self) -> None:
        leftovers = list(self.path.parent.glob(f"{self.path.stem}*.partial"))
        if leftovers or self.path.exists():
            _log.warning("The cache entry %s is incomplete or damaged: making it again.", self.path)
        for leftover in leftovers:
            leftover.unlink()
        for suffix, content in zip(_SUFFIXES, self._contents(), strict=True):
            write_atomically(self.path.with_suffix(suffix), content)

    def _nameless_file(self, content: Iterable[bytes]) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=self.path.parent)  # noqa: SIM115 (`_map` closes it)
        file.writelines(content)
        file.seek(0)
        return file

    def _contents(self) -> Iterator[Iterable[bytes]]:
        """Yields what each file of `_SUFFIXES` holds. Use each before asking for the next."""
        builder = ShardBuilder()
        records = (np.asarray(record, self._dtype) for record in self._build())
        yield (builder.add(record, [record.size]) for record in records)
        yield [builder.crcs()]
        yield [ends := builder.ends()]
        yield [block_crcs(ends)]


def cached_bytes(kind: str, key: Key, make: Callable[[], bytes]) -> bytes:
    """Returns what `make` gives, or what it gave before under this key."""
    shard = CachedShard(kind, key, lambda: [np.frombuffer(make(), np.uint8)])
    return shard.read(0, shard.tokens).tobytes()


class CachedCounts:
    """Counts by index, which a run notes one by one. Unlike a shard, the file grows in place.

    Each has its own CRC. One that is damaged, or that cannot be stored, is only not known.
    """

    _SLOT_BYTES = 8

    def __init__(self, kind: str, key: Key) -> None:
        self._path = _entry_path(kind, key, ".counts")

    def get(self, index: int) -> int | None:
        with contextlib.suppress(OSError), self._path.open("rb", buffering=0) as file:
            slot = os.pread(file.fileno(), self._SLOT_BYTES, index * self._SLOT_BYTES)
            count = int.from_bytes(slot[:4], "little")
            if slot == self._slot(index, count):
                return count
        return None

    def put(self, index: int, count: int) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
            with self._path.open("r+b", buffering=0) as file:
                os.pwrite(file.fileno(), self._slot(index, count), index * self._SLOT_BYTES)

    @staticmethod
    def _slot(index: int, count: int) -> bytes:
        return count.to_bytes(4, "little") + block_crcs(f"{index} {count}".encode())
