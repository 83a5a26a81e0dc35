"""Problems made of inputs and targets."""

import abc
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.core.tasks import Image, Label, Modality, Task, Text
from moe_transformer.data.examples.dataset import ExampleDataset
from moe_transformer.data.examples.sources import Example, Share, Source, Spooled, require_valid
from moe_transformer.data.packing import encode, masked
from moe_transformer.data.problem import Dataset, DocumentGroup, Problem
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
    def examples(self, split: str) -> Iterable[Example] | Source:
        """The same `(input, target)` pairs at every call. A `Source` is read in place."""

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
        return ExampleDataset(self, sources, self.fitting(tasks)[0], tokenizer)

    def document_groups(self) -> Iterable[DocumentGroup]:
        if self.tasks() != (Task(),) or isinstance(self, MaskedProblem):
            return super().document_groups()

        def texts(source: Source, first: int) -> Iterator[str]:
            return (source[i][1] for i in range(len(source))[first : first + _GROUP_EXAMPLES])

        return (
            DocumentGroup(split, functools.partial(texts, source, first))
            for split, source in self._sources.items()
            for first in range(0, len(source), _GROUP_EXAMPLES)
        )

    def _encode(self, value: Any, modality: Any, tokenizer: Tokenizer, where: str) -> np.ndarray:
        require_valid(value, modality, where)
        return encode(value, modality, tokenizer, where)

    @functools.cached_property
    def _sources(self) -> dict[str, Source]:
        sources = {}
        for split in self.checked_splits(self.splits()):
            name, source = f"the {split} split of {self.name}", self.examples(split)
            if not isinstance(source, Source):
                again: Any = functools.partial(self.examples, split)
                recall = functools.partial(self.remembered, f"{split} examples")
                source = Spooled(name, again, (self.inputs, self.targets), recall)
            if not len(source):
                raise UserError(f"{name} is empty. It needs at least one example.")
            sources[split] = source
        return sources

    def _completed(self, modality: Any, side: int) -> Any:
        if modality not in (Label(), Image()):
            return modality
        summaries = [s.summary for s in self._sources.values() if isinstance(s, Spooled)]
        if len(summaries) < len(self._sources):
            raise UserError(f"{self.name} gives a Source, so it must fill in its {modality}.")
        if modality == Image():
            return Image(summaries[0].shapes[side])
        return Label(tuple(sorted(set().union(*(s.names[side] for s in summaries)))))


class MaskedProblem(ExampleProblem):
    """Each example is `(None, text)`, which it turns into tokens with a loss mask itself."""

    inputs = None

    @abc.abstractmethod
    def tokenize(self, text: str, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
        """All the ids that the model sees, start and end tokens too, and which it learns."""

    def _encode(self, value: Any, modality: Any, tokenizer: Tokenizer, where: str) -> np.ndarray:
        if modality is None:
            return super()._encode(value, modality, tokenizer, where)
        require_valid(value, modality, where)
        try:
            ids, mask = map(np.asarray, self.tokenize(value, tokenizer))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if ids.shape != mask.shape or ids.ndim != 1 or not mask[1:].any():
            raise UserError(f"{where} needs a mask for each id, and one to learn after the first.")
        return masked(ids, mask)
