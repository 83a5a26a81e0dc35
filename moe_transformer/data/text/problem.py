"""Language modelling on documents of text."""

import abc
import functools
from collections.abc import Iterable, Iterator, Sequence

from moe_transformer.core.tasks import Task
from moe_transformer.data.problem import (
    Batch,
    Counts,
    DataConfig,
    Dataset,
    Document,
    DocumentGroup,
    Problem,
)
from moe_transformer.data.text import stream as packing
from moe_transformer.data.text.corpus import Corpus
from moe_transformer.data.tokenizers.tokenizer import Tokenizer
from moe_transformer.data.vocabulary import learn


class TextProblem(Problem):
    """A problem that gives only its documents. Tokenising, caching and packing are done for it."""

    def splits(self) -> Sequence[str]:
        """Which of "train", "validation" and "test" it has."""
        return ("train", "validation")

    @abc.abstractmethod
    def documents(self, split: str) -> Iterable[Document]:
        """The same documents at every call: each a str, or an iterable of str to stream it."""

    def document_groups(self) -> Iterable[DocumentGroup]:
        for split in self.checked_splits(self.splits()):
            yield DocumentGroup(split, functools.partial(self.documents, split))

    def prepare(
        self, tokenizer: Tokenizer | None = None, tasks: Sequence[Task] | None = None
    ) -> Dataset:
        corpora = {
            split: Corpus(
                f"the {split} split of {self.name}",
                functools.partial(self.documents, split),
                functools.partial(self.remembered, f"{split} text"),
            )
            for split in self.checked_splits(self.splits())
        }
        dataset = _TextDataset(self.name, corpora, self.fitting(tasks)[0])
        dataset.tokenizer = tokenizer or learn(self.config[DataConfig], dataset)
        return dataset


class StreamDataset(Dataset):
    """Each split is one stream of tokens, which is cut into rows."""

    def __init__(self, name: str, splits: Iterable[str], task: Task) -> None:
        self.name, self.splits, self.tasks = name, tuple(splits), (task,)
        self._streams: dict[str, packing.Stream] = {}

    @abc.abstractmethod
    def open_stream(self, split: str) -> packing.Stream:
        """Called at the first use, as a mixture sets `tokenizer` after `prepare`."""

    def stream(self, split: str) -> packing.Stream:
        self.require_split(split)
        if split not in self._streams:
            self._streams[split] = self.open_stream(split)
        return self._streams[split]

    def train_batch(self, examples: range, seq_len: int, seed: int) -> Batch:
        return packing.shuffled_rows(self.stream("train"), self.tokenizer, examples, seq_len, seed)

    def epochs(self, examples: int, seq_len: int) -> float:
        return examples / packing.rows_per_epoch(self.stream("train"), seq_len)

    def eval_batches(self, split: str, batch_size: int, seq_len: int) -> Iterator[Batch]:
        return packing.ordered_rows(self.stream(split), self.tokenizer, batch_size, seq_len)


class _TextDataset(StreamDataset):
    def __init__(self, name: str, corpora: dict[str, Corpus], task: Task) -> None:
        super().__init__(name, corpora, task)
        self._corpora = corpora

    def sample(self) -> Iterator[str]:
        self.require_split("train")
        return self._corpora["train"].sample()

    def _sample_key(self) -> str:
        self.require_split("train")
        return self._corpora["train"].facts.fingerprint

    def fingerprint(self) -> dict[str, str]:
        return {split: corpus.facts.fingerprint for split, corpus in self._corpora.items()}

    def counts(self, split: str, seq_len: int) -> Counts:
        self.require_split(split)
        return Counts(*self._corpora[split].facts[1:])

    def open_stream(self, split: str) -> packing.Stream:
        return self._corpora[split].tokens(self.tokenizer)
