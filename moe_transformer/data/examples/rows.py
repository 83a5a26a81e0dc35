"""The order of a problem's training examples, as rows that can each be found from their number."""

import bisect
import contextlib
import functools
import itertools
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from moe_transformer.core.ticker import Ticker
from moe_transformer.data.cache import Cached, Key, entry_path
from moe_transformer.data.packing import Piece, Row, Rows
from moe_transformer.data.text.stream import shuffled

PACKED_TOGETHER = 2048
"""Examples. Like the other sizes here, it decides the data order, so it must not change."""
_LANES, _WINDOWS_IN_A_SURVEY = 64, 4


class Examples(NamedTuple):
    size: int
    pieces: Callable[[int, int], list[Piece]]
    """Of the example at an index, given the seed of this visit."""
    layout: Rows
    key: Key
    """All that the pieces follow from."""


class Density(NamedTuple):
    """By a sample, so many examples fill so many rows."""

    examples: int
    rows: int


class Order(Protocol):
    def rows(self, places: range, seed: int) -> list[Row]: ...

    def epochs(self, rows: int) -> float: ...


class OnePerRow(NamedTuple):
    """For examples that each fill a row, as images do."""

    examples: Examples

    def rows(self, places: range, seed: int) -> list[Row]:
        visits = zip(shuffled(places, self.examples.size, seed).tolist(), places, strict=True)
        return [self.examples.pieces(index, place + seed) for index, place in visits]

    def epochs(self, rows: int) -> float:
        return rows / self.examples.size


class PackedOnce:
    """All examples are packed once, and each epoch shuffles those rows."""

    def __init__(self, examples: Examples, varies: bool) -> None:
        """`varies` is whether an example's pieces depend on the seed."""
        self._examples, self._varies = examples, varies
        # A long document is in many rows.
        self._measured = functools.lru_cache(64)(lambda index: examples.pieces(index, index))
        self._table = Cached("rows", examples.key, self._pack, np.int64)
        self._count = int(self._table[-1:][0])

    def rows(self, places: range, seed: int) -> list[Row]:
        numbers, size = shuffled(places, self._count, seed).tolist(), self._examples.size
        visits = zip(numbers, places, strict=True)
        return [self._row(n, seed + place // self._count * size) for n, place in visits]

    def epochs(self, rows: int) -> float:
        return rows / self._count

    def _pack(self) -> Iterator[bytes]:
        """Each row's examples and pieces, then where each row starts, and then the rows' number."""
        (size, _, layout, _), edges, ticker = self._examples, [0], Ticker("packing")
        for first in range(0, size, PACKED_TOGETHER):
            indices = shuffled(range(first, min(first + PACKED_TOGETHER, size)), size, 0).tolist()
            found = [(i, n, p.size) for i in indices for n, p in enumerate(self._measured(i))]
            for start in range(0, len(found), 4 * PACKED_TOGETHER):
                some = found[start : start + 4 * PACKED_TOGETHER]
                for row in layout.first_fit([own[2] for own in some]):
                    edges.append(edges[-1] + 2 * len(row))
                    yield np.array([some[i][:2] for i in row], np.int64).tobytes()
            ticker.tick(first, "examples", first / size)
        yield np.array([*edges, len(edges) - 1], np.int64).tobytes()

    def _row(self, number: int, seed: int) -> Row:
        at = len(self._table) - 2 - self._count + number
        members = self._table[slice(*self._table[at : at + 2].tolist())].reshape(-1, 2).tolist()
        row, layout = [self._measured(index)[n] for index, n in members], self._examples.layout
        # An example that this visit makes too long for its row stays as it was measured.
        for place, (index, n) in enumerate(members if self._varies else ()):
            fresh, measured = self._examples.pieces(index, seed + index), self._measured(index)
            is_alike = [p.size for p in fresh] == [p.size for p in measured]
            if is_alike or len(fresh) == len(measured) == 1:
                tried = [*row[:place], fresh[n], *row[place + 1 :]]
                used = np.sum([piece.size for piece in tried], 0)
                row = tried if (used <= (layout.input_length, layout.length)).all() else row
        return row


class Lanes:
    """For more examples than can be measured first. Each lane packs its own windows as it goes.

    A lane fills the same places of every batch, so a host reads only its own lanes' examples.
    """

    def __init__(self, examples: Examples, density: Density, batch_size: int) -> None:
        self._examples, self._density, self._batch_size = examples, density, batch_size
        self._lanes = max(n for n in range(1, _LANES + 1) if batch_size % n == 0)
        self._size = max(density.examples // _WINDOWS_IN_A_SURVEY, 1)
        self._packed = functools.lru_cache(2 * self._lanes)(self._pack)
        self._starts: dict[tuple[int, int], list[int]] = {}
        """By seed and lane: the lane's rows before each of its windows."""

    def rows(self, places: range, seed: int) -> list[Row]:
        return [self._row(place, seed) for place in places]

    def epochs(self, rows: int) -> float:
        return rows * self._density.examples / self._density.rows / self._examples.size

    def _row(self, place: int, seed: int) -> Row:
        step, slot = divmod(place, self._batch_size)
        lane, offset = divmod(slot, width := self._batch_size // self._lanes)
        starts, own = self._starts.setdefault((seed, lane), [0]), step * width + offset
        ticker = Ticker("finding this step's place in the data")
        while starts[-1] <= own:
            window = (len(starts) - 1) * self._lanes + lane
            starts.append(starts[-1] + self._length(window, seed, skipped=own - starts[-1]))
            ticker.tick(starts[-1], "rows", min(starts[-1] / (own + 1), 1))
        turn = bisect.bisect_right(starts, own) - 1
        return self._packed(turn * self._lanes + lane, seed)[own - starts[turn]]

    def _pack(self, window: int, seed: int) -> Sequence[Row]:
        size = self._examples.size
        epoch, slot = divmod(window, -(-size // self._size))
        places = range(epoch * size, (epoch + 1) * size)[slot * self._size :][: self._size]
        rows = _packed(self._examples, places, seed)
        return [rows[i] for i in shuffled(range(len(rows)), max(len(rows), 1), seed + window + 1)]

    def _length(self, window: int, seed: int, skipped: int) -> int:
        """The cache keeps each window's number of rows, so that resuming tokenises none again.

        It is asked only about a window that lies within the `skipped` rows.
        """
        if self._examples.key is None:
            return len(self._packed(window, seed))
        path = entry_path("windows", (self._examples.key, seed))

        def entry(count: int) -> bytes:
            return struct.pack("<II", count, zlib.crc32(f"{window} {count}".encode()))

        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            with os.fdopen(file, "rb"):
                stored = os.pread(file, 8, 8 * window)
                count = int.from_bytes(stored[:4], "little")
                if stored == entry(count) and 0 < count <= skipped:
                    return count
                os.pwrite(file, entry(len(self._packed(window, seed))), 8 * window)
        return len(self._packed(window, seed))


def _packed(examples: Examples, places: range, seed: int) -> list[list[Piece]]:
    visits = zip(shuffled(places, examples.size, seed).tolist(), places, strict=True)
    pieces = (examples.pieces(index, place + seed) for index, place in visits)
    return examples.layout.pack([*itertools.chain.from_iterable(pieces)])
