"""The order of training: each epoch is a fresh shuffle, and any place in it is found directly."""

import abc
import math

import numpy as np

from moe_transformer.data.packing import Row


class Order(abc.ABC):
    """An endless sequence of rows. A row follows from its place and the seed alone."""

    @abc.abstractmethod
    def rows(self, places: range, seed: int) -> list[Row]: ...

    @abc.abstractmethod
    def epochs(self, rows: int) -> float:
        """Returns how many passes over the data this many rows make."""


class ShuffledRows(Order):
    """Each epoch has each of `count` numbered rows once. A subclass says what a row holds."""

    count: int

    @abc.abstractmethod
    def row(self, number: int, place: int, seed: int) -> Row:
        """Returns the row of this number, which may vary with the `place` of its visit."""

    def rows(self, places: range, seed: int) -> list[Row]:
        numbers = shuffled(places, self.count, seed).tolist()
        return [
            self.row(number, place, seed) for number, place in zip(numbers, places, strict=True)
        ]

    def epochs(self, rows: int) -> float:
        return rows / self.count


def shuffled(places: range, size: int, seed: int) -> np.ndarray:
    """Returns what stands at these places in an endless run of fresh shuffles of range(size)."""
    places_B = np.arange(places.start, places.stop, places.step).astype(np.uint64)
    epoch_B, slot_B = np.divmod(places_B, np.uint64(size))
    return _permute(slot_B, size, epoch_keys(epoch_B, seed))


def epoch_keys(epoch_B: np.ndarray, seed: int) -> np.ndarray:
    """Returns a random uint64 for each epoch."""
    return _mix(_mix(np.array([seed % 2**64], np.uint64)) + epoch_B)


def _permute(index_B: np.ndarray, size: int, key_B: np.ndarray) -> np.ndarray:
    """Returns where a keyed shuffle of range(size) sends each index, without a table.

    A Feistel network shuffles the smallest square that holds `size`, and an index that lands
    outside goes through again (Black and Rogaway, 2002).
    """
    side = np.uint64(math.isqrt(size - 1) + 1)
    index_B, pending_B = index_B.copy(), np.ones(len(index_B), bool)
    while pending_B.any():
        left, right = np.divmod(index_B[pending_B], side)
        key = key_B[pending_B]
        for _ in range(4):
            key = _mix(key)
            left, right = right, (left + _mix(key + right) % side) % side
        index_B[pending_B] = left * side + right
        pending_B = index_B >= size
    return index_B.astype(np.int64)


def _mix(x: np.ndarray) -> np.ndarray:
    """Hashes by SplitMix64. NumPy's generators may change between versions, and a run must not."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)
