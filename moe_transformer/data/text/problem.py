"""Language modelling on documents of text."""

import abc
import functools
from collections.abc import Iterable, Iterator, Sequence

from moe_transformer.core.tasks import Task
from moe_transformer.data.problem import (
    Counts,
    DataConfig,
    Dataset,
    Document,
    DocumentGroup,
    Problem,
)
from moe_transformer.data.text.corpus import Corpus
from moe_transformer.data.text.dataset import StreamDataset
from moe_transformer.data.text.stream import Tokens, TokenStream
from moe_transformer.data.tokenizers.tokenizer import Tokenizer
from moe_transformer.data.vocabulary import learn


class TextProblem(Problem):
    """A problem that gives only its documents. Tokenising, caching and packing are done for it."""

    def splits(self) -> Sequence[str]:
        """Returns which of "train", "validation" and "test" it has."""
        return ("train", "validation")

    @abc.abstractmethod
    def documents(self, split: str) -> Iterable[Document]:
        """Gives the same documents at every call: each a str, or an iterable of str to stream."""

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
        dataset = _TextDataset(self, corpora, self.fitting(tasks)[0])
        dataset.tokenizer = tokenizer or learn(self.config[DataConfig], dataset)
        return dataset


class _TextDataset(StreamDataset):
    def __init__(self, problem: Problem, corpora: dict[str, Corpus], task: Task) -> None:
        super().__init__(problem, corpora, task)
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
        facts = self._corpora[split].facts
        return Counts(facts.bytes, facts.words)

    def open_stream(self, split: str) -> TokenStream:
        tokens = Tokens([self._corpora[split].tokens(self.tokenizer)])
        return TokenStream(tokens, self.tokenizer, self._config[DataConfig].tokenizer)
