"""What training and evaluation ask of any kind of data."""

import abc
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np

from moe_transformer.config import Count, Experiment, Section, name_in
from moe_transformer.data.tokenizer import Tokenizer
from moe_transformer.registry import register

SPLITS = ("train", "validation", "test")
Batch = dict[str, np.ndarray]


@register.section("data")
class DataConfig(Section):
    """How text is read and turned into tokens."""

    tokenizer: Annotated[str, name_in(register.tokenizer)] = "bytes"
    """A registered tokenizer: `bytes`, or `sentencepiece`, which learns from the training split."""
    vocab_size: Count = 8192
    """The most tokens that a learned vocabulary may have. `bytes` ignores it."""
    text_key: str = "text"
    """The field of a JSON Lines row that holds its text."""

    def expected_vocab_size(self) -> int:
        """Without reading any data, so a learned vocabulary counts as `vocab_size`."""
        tokenizer = register.tokenizer[self.tokenizer]
        return self.vocab_size if tokenizer.learns else tokenizer().vocab_size


class Dataset(abc.ABC):
    """A problem's splits as batches.

    A batch has int32 [B, L] arrays "tokens" (the model's inputs), "targets", "segments" (0 is
    padding; a row's documents count from 1) and "positions" (from 0 in each segment), and float32
    "weights" (1 on real targets). Asking for a split that is not in `splits` is a UserError.
    """

    tokenizer: Tokenizer
    splits: tuple[str, ...]

    @abc.abstractmethod
    def fingerprint(self) -> dict[str, str]:
        """For each split, a readable line that changes when, and only when, its content does."""

    @abc.abstractmethod
    def train_batch(self, examples: range, seq_len: int, seed: int) -> Batch:
        """These rows of an endless shuffled stream. A row is the same in any range that has it."""

    @abc.abstractmethod
    def epochs(self, examples: int, seq_len: int) -> float:
        """How many passes over the training split this many rows make."""

    @abc.abstractmethod
    def eval_batches(self, split: str, batch_size: int, seq_len: int) -> Iterator[Batch]:
        """Batches of one shape, the last one padded, that hold every target exactly once."""

    @abc.abstractmethod
    def num_bytes(self, split: str) -> int:
        """The size of the split's text in UTF-8, for bits per byte."""


class Problem(abc.ABC):
    """A source of data, named by `@register.problem`. `path` is `--data`."""

    def __init__(self, config: Experiment, path: Path | None = None) -> None:
        self.config = config
        self.path = None if path is None else Path(path)

    @abc.abstractmethod
    def prepare(self, tokenizer: Tokenizer | None = None) -> Dataset:
        """The data under a run's `tokenizer`, or else under a new one that the config describes."""
