"""Which examples each training row holds. Every size here decides that, so none may change."""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moe_transformer.core.progress import progress
from moe_transformer.data.cache import CachedCounts, CachedShard
from moe_transformer.data.order import Order, ShuffledRows, shuffled
from moe_transformer.data.packing import Piece, Row, Rows
from moe_transformer.data.provenance import Key

PACKED_TOGETHER = 2048
"""The examples that the packer sees at once."""
_MOST_PIECES = 4 * PACKED_TOGETHER
_MOST_LANES = 64
_WINDOWS_IN_A_SURVEY = 4


class TrainingExamples(NamedTuple):
    size: int
    pieces: Callable[[int, int], list[Piece]]
    """Lays out the example at an index, given the seed of this visit."""
    layout: Rows
    key: Key
    """All that the pieces follow from."""


class Density(NamedTuple):
    """By a sample, so many examples fill so many rows."""

    examples: int
    rows: int


class OnePerRow(ShuffledRows):
    """For examples that each fill a row, as images do, and so need no packing."""

    def __init__(self, examples: TrainingExamples) -> None:
        self._examples, self.count = examples, examples.size

    def row(self, number: int, place: int, seed: int) -> Row:
        return self._examples.pieces(number, place + seed)


class PackedOnce(ShuffledRows):
    """All examples are packed once. `varies` is whether their pieces depend on the seed."""

    def __init__(self, examples: TrainingExamples, varies: bool) -> None:
        self._examples, self._varies = examples, varies
        # A long document is in many rows.
        self._measured = functools.lru_cache(64)(lambda index: examples.pieces(index, index))
        self._table = CachedShard("rows", examples.key, self._pack, np.int64)
        self.count = len(self._table)

    def row(self, number: int, place: int, seed: int) -> Row:
        members = self._table.records(number, 1)[0].reshape(-1, 2).tolist()
        row = [self._measured(index)[part] for index, part in members]
        if not self._varies:
            return row
        epoch_seed = seed + place // self.count * self._examples.size
        room = self._examples.layout.input_length, self._examples.layout.length
        for slot, (index, part) in enumerate(members):
            fresh, measured = (
                self._examples.pieces(index, epoch_seed + index),
                self._measured(index),
            )
            is_cut_alike = [piece.size for piece in fresh] == [piece.size for piece in measured]
            if is_cut_alike or len(fresh) == len(measured) == 1:
                changed = [*row[:slot], fresh[part], *row[slot + 1 :]]
                # An example that this visit makes too long for its row stays as it was measured.
                if (np.sum([piece.size for piece in changed], axis=0) <= room).all():
                    row = changed
        return row

    def _pack(self) -> Iterator[np.ndarray]:
        """Yields each row as pairs of an example's index and the number of one of its pieces."""
        size, layout = self._examples.size, self._examples.layout
        with progress("packing", "examples", total=size) as bar:
            for first in range(0, size, PACKED_TOGETHER):
                indices = shuffled(range(size)[first : first + PACKED_TOGETHER], size, 0).tolist()
                members, sizes = [], []
                for index in indices:
                    for part, piece in enumerate(self._measured(index)):
                        members.append((index, part))
                        sizes.append(piece.size)
                for start in range(0, len(members), _MOST_PIECES):
                    for row in layout.first_fit(sizes[start : start + _MOST_PIECES]):
                        yield np.array([members[start + slot] for slot in row])
                bar.update(len(indices))


class Lanes(Order):
    """For more examples than can be measured first, whose rows therefore have no numbers.

    The shuffled examples are cut into windows, which lanes take in turn and pack as they go. A
    lane fills the same places of every batch, so a host reads only its own lanes' examples.
    """

    def __init__(self, examples: TrainingExamples, density: Density, batch_size: int) -> None:
        self._examples, self._density, self._batch_size = examples, density, batch_size
        self._lanes = max(n for n in range(1, _MOST_LANES + 1) if batch_size % n == 0)
        self._window_size = max(density.examples // _WINDOWS_IN_A_SURVEY, 1)
        self._packed = functools.lru_cache(2 * self._lanes)(self._pack)
        self._starts: dict[tuple[int, int], list[int]] = {}
        """By seed and lane: the lane's rows before each of its windows."""

    def rows(self, places: range, seed: int) -> list[Row]:
        return [self._row(place, seed) for place in places]

    def epochs(self, rows: int) -> float:
        return rows * self._density.examples / self._density.rows / self._examples.size

    def _row(self, place: int, seed: int) -> Row:
        width = self._batch_size // self._lanes
        step, slot = divmod(place, self._batch_size)
        lane, offset = divmod(slot, width)
        number = step * width + offset
        starts = self._starts.setdefault((seed, lane), [0])
        if starts[-1] <= number:
            self._advance(starts, lane, seed, number)
        turn = bisect.bisect_right(starts, number) - 1
        return self._packed(turn * self._lanes + lane, seed)[number - starts[turn]]

    def _advance(self, starts: list[int], lane: int, seed: int, number: int) -> None:
        """Extends a lane's `starts` beyond its row of this number.

        The cache keeps each window's number of rows, so that resuming tokenises none again.
        """
        key = self._examples.key
        lengths = CachedCounts("windows", (key, seed)) if key else None
        with progress("finding this step's data", "rows", total=number + 1 - starts[-1]) as bar:
            while starts[-1] <= number:
                window = (len(starts) - 1) * self._lanes + lane
                length = lengths.get(window) if lengths else None
                if not length or starts[-1] + length > number:  # The last is packed anyway.
                    length = len(self._packed(window, seed))
                    if lengths:
                        lengths.put(window, length)
                starts.append(starts[-1] + length)
                bar.update(length)

    def _pack(self, window: int, seed: int) -> Sequence[Row]:
        size = self._examples.size
        epoch, slot = divmod(window, -(-size // self._window_size))
        epoch_places = range(epoch * size, (epoch + 1) * size)
        places = epoch_places[slot * self._window_size : (slot + 1) * self._window_size]
        pieces: list[Piece] = []
        for index, place in zip(shuffled(places, size, seed).tolist(), places, strict=True):
            pieces += self._examples.pieces(index, place + seed)
        rows = self._examples.layout.pack(pieces)
        return [rows[i] for i in shuffled(range(len(rows)), max(len(rows), 1), seed + window + 1)]
