"""What a mixture and a blend share: named parts under one tokenizer."""

import abc
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moe_transformer.core.batch import Batch
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import NAME
from moe_transformer.data.problem import SPLITS, Counts, DataConfig, Dataset, Problem
from moe_transformer.data.tokenizers.published import PUBLISHED
from moe_transformer.data.tokenizers.tokenizer import Tokenizer
from moe_transformer.data.vocabulary import learn


class ProblemOfParts(Problem):
    """Its parts share one tokenizer."""

    @abc.abstractmethod
    def parts(self) -> Mapping[str, tuple[Problem, Any]]: ...

    def own_tokenizer(self) -> tuple[str, Tokenizer] | None:
        return next(filter(None, (part.own_tokenizer() for part, _ in self._parts.values())), None)

    def _share_tokenizer(self, whole: Dataset, tokenizer: Tokenizer | None) -> Dataset:
        config = self.config[DataConfig]
        if not (tokenizer or config.tokenizer.startswith(PUBLISHED)):
            _, tokenizer = self.own_tokenizer() or ("", None)
        whole.tokenizer = tokenizer or learn(config, whole)
        for dataset in whole.parts():  # None has tokenised anything yet.
            dataset.tokenizer = whole.tokenizer
        return whole

    @functools.cached_property
    def _parts(self) -> Mapping[str, tuple[Problem, Any]]:
        if not (parts := self.parts()):
            raise UserError(f"{self.name} has no parts.")
        for name, (problem, _) in parts.items():
            if not (isinstance(name, str) and NAME.fullmatch(name)):
                raise UserError(
                    f"{name!r} cannot name a part: use a letter, then letters, digits and _."
                )
            if isinstance(problem, ProblemOfParts):
                raise UserError(f"the part {name} is a mixture too. List its parts instead.")
        self._check_weights({name: weight for name, (_, weight) in parts.items()})
        return parts

    @abc.abstractmethod
    def _check_weights(self, weights: Mapping[str, Any]) -> None: ...


class DatasetOfParts(Dataset):
    def __init__(self, name: str, parts: Mapping[str, Dataset]) -> None:
        self.name, self._named, self._parts = name, parts, list(parts.values())
        self.splits = tuple(s for s in SPLITS if any(s in part.splits for part in self._parts))

    def parts(self) -> Sequence[Dataset]:
        return self._parts

    def parts_by_name(self) -> Mapping[str, Dataset]:
        return self._named

    def sample(self) -> Iterator[str]:
        return itertools.chain.from_iterable(part.sample() for part in self._parts)

    def _sample_key(self) -> str:
        return "; ".join(part._sample_key() for part in self._parts)

    def eval_batches(self, split: str, batch_size: int, seq_len: int) -> Iterator[Batch]:
        raise TypeError("a mixture is evaluated by its parts")

    def counts(self, split: str, seq_len: int) -> Counts:
        raise TypeError("a mixture is evaluated by its parts")
