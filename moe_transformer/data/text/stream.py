"""Cuts the stream `end doc1 end doc2 end` into rows. Every token but the first is a target."""

import math
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from moe_transformer.data.problem import Batch
from moe_transformer.data.tokenizers.tokenizer import Tokenizer


class Stream(Protocol):
    """Ids that start with the end token. One within a document is stored as `vocab_size`."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> np.ndarray: ...


class Counted(Iterator[Batch]):
    """Batches whose number `operator.length_hint` gives, for progress."""

    def __init__(self, batches: Iterator[Batch], count: int) -> None:
        self._batches, self._count = batches, count

    def __next__(self) -> Batch:
        self._count -= 1
        return next(self._batches)

    def __length_hint__(self) -> int:
        return max(self._count, 0)


def rows_per_epoch(stream_N: Stream, seq_len: int) -> int:
    return -(-(len(stream_N) - 1) // seq_len)


def shuffled_rows(
    stream_N: Stream, tokenizer: Tokenizer, examples: range, seq_len: int, seed: int
) -> Batch:
    """Each epoch turns the stream, as a ring, by a new amount, cuts it and shuffles the rows."""
    rows = rows_per_epoch(stream_N, seq_len)
    _, key_B = _slots_and_keys(examples, rows, seed)
    turn_B = (key_B % np.uint64(len(stream_N) - 1)).astype(np.int64)
    return _cut(stream_N, tokenizer, shuffled(examples, rows, seed), turn_B, seq_len)


def shuffled(places: range, size: int, seed: int) -> np.ndarray:
    """What stands at these places in an endless run of fresh shuffles of range(size)."""
    slot_B, key_B = _slots_and_keys(places, size, seed)
    return _permute(slot_B, size, key_B)


def _slots_and_keys(places: range, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    places_B = np.arange(places.start, places.stop, places.step).astype(np.uint64)
    epoch_B, slot_B = np.divmod(places_B, np.uint64(size))
    return slot_B, _mix(_mix(np.array([seed % 2**64], np.uint64)) + epoch_B)


def ordered_rows(
    stream_N: Stream, tokenizer: Tokenizer, batch_size: int, seq_len: int
) -> Iterator[Batch]:
    firsts = range(0, rows_per_epoch(stream_N, seq_len), batch_size)
    rows = (np.arange(first, first + batch_size, dtype=np.int64) for first in firsts)
    return Counted((_cut(stream_N, tokenizer, r, 0 * r, seq_len) for r in rows), len(firsts))


def _cut(
    stream_N: Stream, tokenizer: Tokenizer, row_B: np.ndarray, turn_B: np.ndarray, seq_len: int
) -> Batch:
    targets, end_id = len(stream_N) - 1, tokenizer.end_id
    column_L = np.arange(seq_len, dtype=np.int32)
    sizes_B = np.clip(targets - row_B * seq_len, 0, seq_len)
    tokens_BxL, targets_BxL = np.zeros((2, len(row_B), seq_len), np.int32)
    for b, start in enumerate(((row_B * seq_len + turn_B) % targets).tolist()):
        # The stream begins with `end_id`, so the ring closes at the start of a document.
        before = min(size := int(sizes_B[b]), targets - start)
        for at, first, count in ((0, start, before), (before, 0, size - before)):
            if count:
                ids = stream_N[first : first + count + 1]
                tokens_BxL[b, at : at + count], targets_BxL[b, at : at + count] = ids[:-1], ids[1:]
    real_BxL = column_L < sizes_B[:, None]
    starts_BxL = (tokens_BxL == end_id) | (column_L == 0)
    if tokenizer.start_ids:
        tokens_BxL = np.where(tokens_BxL == end_id, tokenizer.start_ids[0], tokens_BxL)
    else:  # The end token guesses a document's first token, in a segment of its own.
        starts_BxL[:, 1:] |= tokens_BxL[:, :-1] == end_id
    arrays = {
        "tokens": np.where(tokens_BxL == tokenizer.vocab_size, end_id, tokens_BxL),
        "targets": np.where(targets_BxL == tokenizer.vocab_size, end_id, targets_BxL),
        "segments": np.cumsum(starts_BxL, axis=1, dtype=np.int32),
        "positions": column_L - np.maximum.accumulate(starts_BxL * column_L, axis=1),
    }
    batch: Any = {name: (x_BxL * real_BxL).astype(np.int32) for name, x_BxL in arrays.items()}
    return batch | {"weights": real_BxL.astype(np.float32)}


def _permute(index_B: np.ndarray, size: int, key_B: np.ndarray) -> np.ndarray:
    """Where a keyed shuffle of range(size) sends each index, without a table.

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
    """SplitMix64. NumPy's generators may change between versions, and a resumed run must not."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)
