"""What training and evaluation ask of any kind of data."""

import abc
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import pydantic

from moe_transformer.core.batch import Batch
from moe_transformer.core.config import Affects, Count, Experiment, Needs, Section
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import is_built_in, register
from moe_transformer.core.tasks import Task
from moe_transformer.data.cache import cached_bytes
from moe_transformer.data.packing import NO_FIELDS
from moe_transformer.data.provenance import Key, digest
from moe_transformer.data.readers.formats import plug_in_readers
from moe_transformer.data.source import Source
from moe_transformer.data.tokenizers.published import PUBLISHED, published_tokenizer
from moe_transformer.data.tokenizers.tokenizer import Tokenizer
from moe_transformer.storage.listings import stamps
from moe_transformer.storage.paths import absolute, locate

SPLITS = ("train", "validation", "test")


_T = TypeVar("_T")
Document = str | Iterable[str]
Remembered = Callable[[Callable[[], Any]], Any]
"""It returns the JSON value that a function gives, or gave before for the same files."""


def _known_tokenizer(name: str) -> str:
    if not name.startswith(PUBLISHED):
        register.tokenizer[name]
    elif name == PUBLISHED:
        raise ValueError("name one after hf:, as in hf:openai-community/gpt2.")
    return name


@register.section("data")
class DataConfig(Section):
    """How text is read and turned into tokens."""

    affects_by_default = Affects.STATE

    tokenizer: Annotated[str, pydantic.AfterValidator(_known_tokenizer), Affects.TOKENIZER] = (
        "bytes"
    )
    """`bytes`; `hf:NAME_OR_FOLDER`, a published one; or `sentencepiece` or `huggingface`, which a
    new run learns from its data."""
    vocab_size: Annotated[
        Count, Needs("tokenizer", ("sentencepiece", "huggingface")), Affects.TOKENIZER
    ] = 8192
    """The most tokens that a learned vocabulary may have."""
    text_key: str = "text"
    """The field of a row, or the column of a table, that holds its text."""
    train_files: str | None = None
    """Files, folders or patterns such as `a/*.txt` in `--data`, separated by commas. If any split
    is named so, no other file is read, and names are not searched for splits."""
    validation_files: str | None = None
    """The same for the validation split."""
    test_files: str | None = None
    """The same for the test split."""

    def expected_vocab_size(self) -> int:
        """Returns the size without reading data, so a learned vocabulary counts as `vocab_size`."""
        if self.tokenizer.startswith(PUBLISHED):
            return published_tokenizer(self.tokenizer).vocab_size
        tokenizer = register.tokenizer[self.tokenizer]
        return self.vocab_size if tokenizer.learns else tokenizer().vocab_size


class Counts(NamedTuple):
    """The size of the targets that an evaluation scores."""

    bytes: int
    words: int
    overlong: int = 0
    """The examples that it leaves out."""

    @classmethod
    def of_tokens(cls, tokenizer: Tokenizer, pieces: Iterable[np.ndarray]) -> "Counts":
        """Counts the text that consecutive pieces of ids spell."""
        size = words = 0
        for ids in pieces:
            for part in np.split(ids, np.flatnonzero(ids == tokenizer.end_id) + 1):
                text = tokenizer.continuing.decode(part)
                size += len(text.encode())
                is_ended = part[-1:].tolist() == [tokenizer.end_id] and not text.endswith("\n")
                words += len(text.split()) + text.count("\n") + is_ended
        return cls(size, words)


class DocumentGroup(NamedTuple):
    """Documents of one split, which `moe prepare` can read apart from the rest."""

    split: str
    documents: Callable[[], Iterable[Document]]
    file: Path | None = None
    """The one file that they are in, if there is one."""


class Dataset(abc.ABC):
    """A problem's splits as batches, whose arrays docs/data.md lists."""

    name: str
    """How a message speaks of it."""
    tokenizer: Tokenizer
    splits: tuple[str, ...]
    tasks: tuple[Task, ...] = (Task(),)
    metrics: tuple[str, ...] = ()
    objective: str | None = None
    """That of its problem."""
    fields: Mapping[str, np.dtype] = NO_FIELDS
    """The type of each `[B, L]` array that its examples add to a batch, by name."""

    @abc.abstractmethod
    def fingerprint(self) -> dict[str, str]:
        """Returns a readable line for each split, which changes exactly when its content does."""

    @abc.abstractmethod
    def sample(self) -> Iterator[str]:
        """Yields some of the training split's text, from which a vocabulary is learned."""

    def _sample_key(self) -> str:
        """Returns what changes whenever `sample` does, under which a vocabulary is cached."""
        return digest(self.sample())

    @abc.abstractmethod
    def train_batch(self, examples: range, seq_len: int, seed: int) -> Batch:
        """Returns these rows of an endless shuffled stream. A row is the same in any range."""

    @abc.abstractmethod
    def epochs(self, examples: int, seq_len: int) -> float:
        """Returns how many passes over the training split this many rows make."""

    @abc.abstractmethod
    def eval_batches(self, split: str, batch_size: int, seq_len: int) -> Iterator[Batch]:
        """Yields batches of one shape, the last one padded, that hold every target exactly once."""

    @abc.abstractmethod
    def counts(self, split: str, seq_len: int) -> Counts: ...

    def pairs(self, split: str, seq_len: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the encoded inputs and targets of those batches, for the `metrics`."""
        raise NotImplementedError

    def references(self, split: str, seq_len: int) -> Iterator[str]:
        """Yields the target texts of `pairs`, which a lossy tokenizer cannot give back."""
        return (self.tokenizer.decode(targets) for _, targets in self.pairs(split, seq_len))

    def source(self, split: str) -> Source:
        """Returns a split's examples as the problem gave them, for a loop with its own rows."""
        raise UserError(f"{self.name} has no separate examples.")

    def parts(self) -> Sequence["Dataset"]:
        """Returns what is evaluated apart: a mixture's tasks, or a blend's sources."""
        return [self]

    def parts_by_name(self) -> Mapping[str, "Dataset"]:
        return {part.tasks[0].name: part for part in self.parts()}

    def source_metrics(self, examples: range, seq_len: int) -> Mapping[str, Mapping[str, float]]:
        """Returns each source's figures for these rows, in the order of a batch's `sources`."""
        return {}

    def require_split(self, split: str) -> None:
        if split not in self.splits:
            raise UserError(f"{self.name} has no {split} split. It has: {', '.join(self.splits)}.")


class Problem(abc.ABC):
    """A source of data, named by `@register.problem`. `path` is `--data`."""

    sections: ClassVar[tuple[type[Section], ...]] = ()
    """The config sections that it reads, besides `data`."""
    metrics: tuple[str, ...] = ()
    """Registered metrics of the decoded outputs, which `moe eval` adds to the loss."""
    objective: ClassVar[str | None] = None
    """The objective that trains on its examples and scores them, if the likelihood cannot."""

    def __init__(self, config: Experiment, path: Path | None = None) -> None:
        self.config = config
        self.path = None if path is None else locate(path)

    @property
    def name(self) -> str:
        return str(self.path or type(self).__name__)

    def tasks(self) -> tuple[Task, ...]:
        return (Task(),)

    @abc.abstractmethod
    def prepare(
        self, tokenizer: Tokenizer | None = None, tasks: Sequence[Task] | None = None
    ) -> Dataset:
        """Returns the data under a run's `tokenizer` and `tasks`, or else under new ones."""

    def own_tokenizer(self) -> tuple[str, Tokenizer] | None:
        """Returns the name and the tokenizer that made the data, if it is already tokens."""
        return None

    def document_groups(self) -> Iterable[DocumentGroup]:
        raise UserError(f"moe prepare takes plain text, and {self.name} is not that.")

    def files_read(self) -> Sequence[Path] | None:
        """Returns every file that the data comes from.

        While they are unchanged, a built-in problem reads none at a start. A plug-in always reads,
        as only that shows what its code now makes of them.
        """
        return None

    def remembered(self, what: str, compute: Callable[[], _T]) -> _T:
        """Returns a JSON value that follows from the `files_read`. A built-in's is cached."""
        if (before := self._data_key()) is None:
            return compute()

        def computed() -> bytes:
            value = json.dumps(compute()).encode()
            if self._data_key() != before:
                raise UserError(f"{self.name} changed while it was being read. Start again.")
            return value

        return json.loads(cached_bytes("facts", (what, before), computed))

    def _data_key(self) -> Key:
        """Returns all that a built-in's documents or examples follow from, without reading them."""
        if not (is_built_in(type(self)) and (files := self.files_read())):
            return None
        if plug_in_readers(files):
            return None
        # The path and a data set's card decide which file is in which split.
        if self.path and (card := self.path / "README.md").is_file():
            files = [*files, card]
        place = self.path and str(absolute(self.path))
        return type(self).__name__, self.reading_settings(), place, stamps(files)

    def reading_settings(self) -> str:
        """Returns the settings that can change its examples."""
        data = self.config[DataConfig].model_dump(exclude={"tokenizer", "vocab_size"})
        return repr((data, [self.config[section] for section in self.sections]))

    def fitting(self, tasks: Sequence[Task] | None) -> Sequence[Task]:
        """Returns the one of a run's `tasks` that this problem serves or, with none, its own."""
        kinds = (own_task := self.tasks()[0]).kinds
        same = [task for task in tasks or [own_task] if task.kinds == kinds]
        if len(same) != 1:
            raise UserError(
                f"{self.name} is {kinds}, and the run's tasks are: "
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
