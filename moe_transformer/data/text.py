"""Language modelling on documents of text."""

import abc
import functools
from collections.abc import Iterable, Iterator, Sequence

from moe_transformer.data import packing
from moe_transformer.data.cache import Cached
from moe_transformer.data.corpus import Corpus, Document
from moe_transformer.data.problem import Batch, Counts, DataConfig, Dataset, Problem
from moe_transformer.data.tokenizer import Tokenizer
from moe_transformer.data.vocabulary import learn
from moe_transformer.tasks import Task


class TextProblem(Problem):
    """A problem that gives only its documents. Tokenising, caching and packing are done for it."""

    def splits(self) -> Sequence[str]:
        """Which of "train", "validation" and "test" it has."""
        return ("train", "validation")

    @abc.abstractmethod
    def documents(self, split: str) -> Iterable[Document]:
        """The same documents at every call: each a str, or an iterable of str to stream it."""

    def prepare(
        self, tokenizer: Tokenizer | None = None, tasks: Sequence[Task] | None = None
    ) -> Dataset:
        corpora = {
            s: Corpus(f"the {s} split of {self.name}", functools.partial(self.documents, s))
            for s in self.checked_splits(self.splits())
        }
        legacy = self.config[DataConfig].legacy_reading
        dataset = _TextDataset(self.name, corpora, self.fitting(tasks)[0], legacy)
        dataset.tokenizer = tokenizer or learn(self.config[DataConfig], dataset)
        return dataset


class _TextDataset(Dataset):
    def __init__(self, name: str, corpora: dict[str, Corpus], task: Task, legacy: bool) -> None:
        self.name, self.splits, self.tasks = name, tuple(corpora), (task,)
        self._corpora, self._legacy = corpora, legacy
        self._streams: dict[str, Cached] = {}

    def sample(self) -> Iterator[str]:
        return self._corpus("train").sample()

    def fingerprint(self) -> dict[str, str]:
        return {split: str(corpus.summary) for split, corpus in self._corpora.items()}

    def train_batch(self, examples: range, seq_len: int, seed: int) -> Batch:
        stream_N = self._stream("train")
        return packing.shuffled_rows(stream_N, self.tokenizer, examples, seq_len, seed)

    def epochs(self, examples: int, seq_len: int) -> float:
        return examples / packing.rows_per_epoch(self._stream("train"), seq_len)

    def eval_batches(self, split: str, batch_size: int, seq_len: int) -> Iterator[Batch]:
        return packing.ordered_rows(self._stream(split), self.tokenizer, batch_size, seq_len)

    def counts(self, split: str, seq_len: int) -> Counts:
        summary = self._corpus(split).summary
        return Counts(summary.bytes, summary.words)

    def _corpus(self, split: str) -> Corpus:
        self.require_split(split)
        return self._corpora[split]

    def _stream(self, split: str) -> Cached:
        if split not in self._streams:
            self._streams[split] = self._corpus(split).tokens(self.tokenizer, self._legacy)
        return self._streams[split]
