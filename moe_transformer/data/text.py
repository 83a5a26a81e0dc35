"""Language modelling on documents of text."""

import abc
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from moe_transformer.data import packing
from moe_transformer.data.cache import cached
from moe_transformer.data.corpus import Corpus, Document
from moe_transformer.data.problem import SPLITS, Batch, DataConfig, Dataset, Problem
from moe_transformer.data.tokenizer import Tokenizer
from moe_transformer.errors import UserError
from moe_transformer.registry import register

_log = logging.getLogger(__name__)


class TextProblem(Problem):
    """A problem that gives only its documents. Tokenising, caching and packing are done for it."""

    def splits(self) -> Sequence[str]:
        """Which of "train", "validation" and "test" it has."""
        return ("train", "validation")

    @abc.abstractmethod
    def documents(self, split: str) -> Iterable[Document]:
        """The same documents at every call: each a str, or an iterable of str to stream it."""

    def prepare(self, tokenizer: Tokenizer | None = None) -> Dataset:
        source, splits = str(self.path or type(self).__name__), self.splits()
        if not splits or set(splits) - set(SPLITS):
            raise UserError(f"{source} has the splits {splits}. Choose from: {', '.join(SPLITS)}.")
        corpora = {
            s: Corpus(f"the {s} split of {source}", functools.partial(self.documents, s))
            for s in SPLITS
            if s in splits
        }
        return _TextDataset(source, corpora, tokenizer or self.config[DataConfig])


class _TextDataset(Dataset):
    def __init__(
        self, source: str, corpora: dict[str, Corpus], tokenizer: Tokenizer | DataConfig
    ) -> None:
        self._source = source
        self._corpora = corpora
        self._streams: dict[str, np.ndarray] = {}
        self.splits = tuple(corpora)
        self.tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else self._learn(tokenizer)

    def fingerprint(self) -> dict[str, str]:
        return {split: str(corpus.summary) for split, corpus in self._corpora.items()}

    def train_batch(self, examples: range, seq_len: int, seed: int) -> Batch:
        stream_N = self._stream("train")
        return packing.shuffled_rows(stream_N, self.tokenizer.end_id, examples, seq_len, seed)

    def epochs(self, examples: int, seq_len: int) -> float:
        return examples / packing.rows_per_epoch(self._stream("train"), seq_len)

    def eval_batches(self, split: str, batch_size: int, seq_len: int) -> Iterator[Batch]:
        return packing.ordered_rows(self._stream(split), self.tokenizer.end_id, batch_size, seq_len)

    def num_bytes(self, split: str) -> int:
        return self._corpus(split).summary.bytes

    def _corpus(self, split: str) -> Corpus:
        if split not in self._corpora:
            raise UserError(
                f"{self._source} has no {split} split. It has: {', '.join(self.splits)}."
            )
        return self._corpora[split]

    def _stream(self, split: str) -> np.ndarray:
        if split not in self._streams:
            self._streams[split] = self._corpus(split).tokens(self.tokenizer)
        return self._streams[split]

    def _learn(self, config: DataConfig) -> Tokenizer:
        kind = register.tokenizer[config.tokenizer]
        if not kind.learns:
            return kind()
        corpus = self._corpus("train")

        def build() -> Iterator[bytes]:
            _log.info("Learning a %s vocabulary from %s.", config.tokenizer, self._source)
            yield kind.train(corpus.sample(), config.vocab_size)

        key = (str(corpus.summary), config.tokenizer, config.vocab_size)
        tokenizer = kind(cached("tokenizer", key, build).tobytes())
        if tokenizer.vocab_size < config.vocab_size:
            _log.warning(
                "data.vocab_size=%d is too large for this corpus: the vocabulary shrinks to %d.",
                config.vocab_size,
                tokenizer.vocab_size,
            )
        return tokenizer
