"""Problems made of inputs and targets."""

import abc
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.core.tasks import Image, Label, Modality, Task, Text
from moe_transformer.data.examples.dataset import ExampleDataset
from moe_transformer.data.examples.encoding import Encoder, Tokenized, field_types
from moe_transformer.data.examples.sources import Share, Spooled
from moe_transformer.data.problem import Dataset, DocumentGroup, Problem
from moe_transformer.data.source import Pair, Source
from moe_transformer.data.tokenizers.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

_GROUP_EXAMPLES = 2**16


class ExampleProblem(Problem):
    """A problem that gives only its examples. Shuffling, tokenising and packing are done for it."""

    inputs: Modality | None = Text()
    targets: Modality = Text()

    def splits(self) -> Sequence[str]:
        """Without a validation split, a fixed tenth of the training split is held out."""
        return ("train",)

    @abc.abstractmethod
    def examples(self, split: str) -> Iterable[Pair] | Source:
        """Gives the same `(input, target)` pairs at every call. A `Source` is read in place."""

    def rearrange(
        self, inputs: np.ndarray, targets: np.ndarray, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Changes an example once it is encoded. In training, `seed` is new at each visit."""
        return inputs, targets

    def tasks(self) -> tuple[Task, ...]:
        if not (isinstance(self.inputs, Modality | None) and isinstance(self.targets, Modality)):
            raise UserError(
                f"the inputs and targets of {type(self).__name__} must each be Text(), Label() or "
                "Image(), with the brackets. Inputs may also be None."
            )
        return (Task(self._completed(self.inputs, 0), self._completed(self.targets, 1)),)

    def prepare(
        self, tokenizer: Tokenizer | None = None, tasks: Sequence[Task] | None = None
    ) -> Dataset:
        sources = dict(self._sources)
        if "train" in sources and "validation" not in sources:
            whole = sources["train"]
            if (count := len(whole)) < 2:
                raise UserError(f"{self.name} has one example, too few to hold any out.")
            _log.info("A fixed 10%% of the examples in %s are the validation split.", self.name)
            sources["train"] = Share(whole, range(count * 9 // 10))
            sources["validation"] = Share(whole, range(count * 9 // 10, count))
        return ExampleDataset(self, sources, self._encoder(self.fitting(tasks)[0]), tokenizer)

    def document_groups(self) -> Iterable[DocumentGroup]:
        if self.tasks() != (Task(),) or isinstance(self, MaskedProblem):
            return super().document_groups()

        def texts(source: Source, first: int) -> Iterator[str]:
            return (source[i][1] for i in range(len(source))[first : first + _GROUP_EXAMPLES])

        groups = []
        for split, source in self._sources.items():
            for first in range(0, len(source), _GROUP_EXAMPLES):
                groups.append(DocumentGroup(split, functools.partial(texts, source, first)))
        return groups

    def _encoder(self, task: Task) -> Encoder:
        is_overridden = getattr(self.rearrange, "__func__", None) is not ExampleProblem.rearrange
        return Encoder(task, None, self.rearrange if is_overridden else None, {})

    @functools.cached_property
    def _sources(self) -> dict[str, Source]:
        sources = {}
        for split in self.checked_splits(self.splits()):
            name, source = f"the {split} split of {self.name}", self.examples(split)
            if not isinstance(source, Source):
                read_again: Any = functools.partial(self.examples, split)
                remembered = functools.partial(self.remembered, f"{split} examples")
                source = Spooled(name, read_again, (self.inputs, self.targets), remembered)
            if not len(source):
                raise UserError(f"{name} is empty. It needs at least one example.")
            sources[split] = source
        return sources

    def _completed(self, modality: Any, side: int) -> Any:
        """Fills in the classes or the image shape that a modality leaves open."""
        if modality not in (Label(), Image()):
            return modality
        contents = []
        for source in self._sources.values():
            if not isinstance(source, Spooled):
                raise UserError(f"{self.name} gives a Source, so it must fill in its {modality}.")
            contents.append(source.contents)
        if modality == Image():
            return Image(tuple(contents[0].shapes[side]))
        names = set[str]().union(*(split.labels[side] for split in contents))
        return Label(tuple(sorted(names)))


class MaskedProblem(ExampleProblem):
    """Each example is `(None, text)`, which it turns into tokens with a loss mask itself."""

    inputs = None
    fields: ClassVar[Mapping[str, type]] = {}
    """The name and type (int, float or bool) of each further field that `tokenize` gives. In a
    batch, each is an array like `weights`, with its value for each target."""

    @abc.abstractmethod
    def tokenize(self, text: str, tokenizer: Tokenizer) -> Tokenized:
        """Returns all the ids that the model sees, start and end tokens too, and which it learns.

        That is `(ids, mask)`, or a dict of `tokens`, `mask` and each of `fields`, with a value for
        each id or one for all. A list of such dicts becomes consecutive segments of one row.
        """

    def _encoder(self, task: Task) -> Encoder:
        fields = field_types(self.fields, type(self).__name__)
        return Encoder(task, self.tokenize, super()._encoder(task).rearrange, fields)
