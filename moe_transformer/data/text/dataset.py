"""Cuts the stream `end doc1 end doc2 end` into rows. Every token but the first is a target."""

import abc
import functools
from collections.abc import Iterable, Iterator

import numpy as np

from moe_transformer.core.batch import Batch
from moe_transformer.core.tasks import Task
from moe_transformer.data.order import ShuffledRows, epoch_keys
from moe_transformer.data.packing import NOTHING, Piece, Row, Rows
from moe_transformer.data.problem import Dataset, Problem
from moe_transformer.data.text.stream import TokenStream
from moe_transformer.data.tokenizers.tokenizer import Tokenizer


class StreamDataset(Dataset):
    """Each split is one stream of tokens."""

    def __init__(self, problem: Problem, splits: Iterable[str], task: Task) -> None:
        self.name, self.splits, self.tasks = problem.name, tuple(splits), (task,)
        self._config = problem.config
        self._streams: dict[str, TokenStream] = {}

    @abc.abstractmethod
    def open_stream(self, split: str) -> TokenStream:
        """Opens a split at its first use, since a blend sets `tokenizer` after `prepare`."""

    def stream(self, split: str) -> TokenStream:
        self.require_split(split)
        if split not in self._streams:
            self._streams[split] = self.open_stream(split)
        return self._streams[split]

    def train_batch(self, examples: range, seq_len: int, seed: int) -> Batch:
        return self._layout(seq_len).collate(self._ring("train", seq_len).rows(examples, seed))

    def epochs(self, examples: int, seq_len: int) -> float:
        return self._ring("train", seq_len).epochs(examples)

    def eval_batches(self, split: str, batch_size: int, seq_len: int) -> Iterator[Batch]:
        ring, layout = self._ring(split, seq_len), self._layout(seq_len)

        def batch(first: int) -> Batch:
            return layout.collate([ring.cut(number) for number in range(first, first + batch_size)])

        firsts = range(0, ring.count, batch_size)
        return _Counted(map(batch, firsts), len(firsts))

    def _ring(self, split: str, seq_len: int) -> "_Ring":
        return _Ring(self.stream(split), self.tokenizer, seq_len)

    def _layout(self, seq_len: int) -> Rows:
        return Rows(self._config, self.tasks[0], self.tokenizer.end_id, seq_len)


class _Ring(ShuffledRows):
    """Each epoch turns the stream, as a ring, by a new amount before it is cut into rows."""

    def __init__(self, stream: TokenStream, tokenizer: Tokenizer, seq_len: int) -> None:
        self._stream, self._tokenizer, self._seq_len = stream, tokenizer, seq_len
        self._targets = len(stream) - 1
        self.count = -(-self._targets // seq_len)

    def row(self, number: int, place: int, seed: int) -> Row:
        return self.cut(number, turn=_epoch_key(place // self.count, seed) % self._targets)

    def cut(self, number: int, turn: int = 0) -> Row:
        """Returns a row of the turned ring. The last may be short, and any beyond it is empty."""
        size = min(self._seq_len, self._targets - number * self._seq_len)
        if size <= 0:
            return []
        start = (number * self._seq_len + turn) % self._targets
        ids = self._stream[start : start + size + 1]
        tokens, targets = ids[:-1], ids[1:]
        if missing := size - len(tokens):  # The ring closes at the start of a document.
            ids = self._stream[0 : missing + 1]
            tokens, targets = np.append(tokens, ids[:-1]), np.append(targets, ids[1:])
        return [self._piece(tokens, targets)]

    def _piece(self, tokens_L: np.ndarray, targets_L: np.ndarray) -> Piece:
        """Makes each document a segment, and gives back the end tokens that documents spell."""
        end_id, escaped = self._tokenizer.end_id, self._tokenizer.vocab_size
        is_end_L = tokens_L == end_id
        is_start = is_end_L[1:]
        if self._tokenizer.start_ids:
            tokens_L = np.where(is_end_L, self._tokenizer.start_ids[0], tokens_L)
        else:  # The end token guesses a document's first token, in a segment of its own.
            is_start = is_start | is_end_L[:-1]
        tokens_L = np.where(tokens_L == escaped, end_id, tokens_L)
        targets_L = np.where(targets_L == escaped, end_id, targets_L)
        return Piece(NOTHING, tokens_L, targets_L, starts=is_start.nonzero()[0] + 1)


@functools.lru_cache(64)
def _epoch_key(epoch: int, seed: int) -> int:
    return int(epoch_keys(np.array([epoch], np.uint64), seed)[0])


class _Counted(Iterator[Batch]):
    """Batches whose number `operator.length_hint` gives, for progress."""

    def __init__(self, batches: Iterator[Batch], count: int) -> None:
        self._batches, self._count = batches, count

    def __next__(self) -> Batch:
        self._count -= 1
        return next(self._batches)

    def __length_hint__(self) -> int:
        return max(self._count, 0)
