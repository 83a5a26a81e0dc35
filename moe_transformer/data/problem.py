"""What training and evaluation ask of any kind of data."""

import abc
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, ClassVar, NamedTuple

import numpy as np

from moe_transformer.batch import Batch
from moe_transformer.config import METHOD, Count, Experiment, Section, name_in
from moe_transformer.data.tokenizer import Tokenizer
from moe_transformer.errors import UserError
from moe_transformer.registry import register
from moe_transformer.tasks import Task

SPLITS = ("train", "validation", "test")


@register.section("data")
class DataConfig(Section):
    """How text is read and turned into tokens."""

    tokenizer: Annotated[str, name_in(register.tokenizer)] = "bytes"
    """`bytes`; or `sentencepiece` or `huggingface`, which a new run learns from its data."""
    vocab_size: Count = 8192
    """The most tokens that a learned vocabulary may have. `bytes` ignores it."""
    text_key: str = "text"
    """The field of a JSON Lines row that holds its text."""
    train_files: str | None = None
    """Files, folders or patterns such as `a/*.txt` in `--data`, separated by commas. If any split
    is named so, no other file is read, and names are not searched for splits."""
    validation_files: str | None = None
    """The same for the validation split."""
    test_files: str | None = None
    """The same for the test split."""
    legacy_reading: Annotated[bool, METHOD] = False
    """Reads files by the rules of release 1, with their mistakes. Its runs do, to resume."""

    def expected_vocab_size(self) -> int:
        """Without reading any data, so a learned vocabulary counts as `vocab_size`."""
        tokenizer = register.tokenizer[self.tokenizer]
        return self.vocab_size if tokenizer.learns else tokenizer().vocab_size


class Counts(NamedTuple):
    """Of the targets that an evaluation scores."""

    bytes: int
    words: int
    overlong: int = 0
    """The examples that it leaves out."""


class Dataset(abc.ABC):
    """A problem's splits as batches, whose arrays docs/data.md lists."""

    name: str
    """How a message speaks of it."""
    tokenizer: Tokenizer
    splits: tuple[str, ...]
    tasks: tuple[Task, ...] = (Task(),)
    metrics: tuple[str, ...] = ()

    @abc.abstractmethod
    def fingerprint(self) -> dict[str, str]:
        """For each split, a readable line that changes when, and only when, its content does."""

    @abc.abstractmethod
    def sample(self) -> Iterator[str]:
        """Some of the training split's text, from which a vocabulary is learned."""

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
    def counts(self, split: str, seq_len: int) -> Counts: ...

    def pairs(self, split: str, seq_len: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The encoded inputs and targets of those batches, for the `metrics`."""
        raise NotImplementedError

    def references(self, split: str, seq_len: int) -> Iterator[str]:
        """The target texts of `pairs`. A lossy tokenizer cannot give them back from their ids."""
        return (self.tokenizer.decode(targets) for _, targets in self.pairs(split, seq_len))

    def parts(self) -> Sequence["Dataset"]:
        """One for each task."""
        return [self]

    def require_split(self, split: str) -> None:
        if split not in self.splits:
            raise UserError(f"{self.name} has no {split} split. It has: {', '.join(self.splits)}.")


class Problem(abc.ABC):
    """A source of data, named by `@register.problem`. `path` is `--data`."""

    sections: ClassVar[tuple[type[Section], ...]] = ()
    """The config sections that it reads, besides `data`."""
    metrics: tuple[str, ...] = ()
    """Registered metrics of the decoded outputs, which `moe eval` adds to the loss."""

    def __init__(self, config: Experiment, path: Path | None = None) -> None:
        self.config = config
        self.path = None if path is None else Path(path)

    @property
    def name(self) -> str:
        return str(self.path or type(self).__name__)

    def tasks(self) -> tuple[Task, ...]:
        return (Task(),)

    @abc.abstractmethod
    def prepare(
        self, tokenizer: Tokenizer | None = None, tasks: Sequence[Task] | None = None
    ) -> Dataset:
        """The data under a run's `tokenizer` and `tasks`, or else under new ones."""

    def fitting(self, tasks: Sequence[Task] | None) -> Sequence[Task]:
        """The one of a run's `tasks` that this problem serves. With none, its own."""
        own = self.tasks()[0]
        same = [task for task in tasks or [own] if task.kinds == own.kinds]
        if len(same) != 1:
            raise UserError(
                f"{self.name} is {own.kinds}, and the run's tasks are: "
                + ", ".join(f"{task.name} ({task.kinds})" for task in tasks or ())
                + (". Name the one that it serves, in a mixture." if same else ".")
            )
        return same

    def checked_splits(self, splits: Sequence[str]) -> list[str]:
        if not splits or set(splits) - set(SPLITS):
            raise UserError(
                f"{self.name} has the splits {splits}. Choose from: {', '.join(SPLITS)}."
            )
        return [split for split in SPLITS if split in splits]
