"""Several problems for one model. Each step trains on one of them."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from moe_transformer.data.problem import SPLITS, Batch, Counts, DataConfig, Dataset, Problem
from moe_transformer.data.tokenizer import ByteTokenizer, Tokenizer
from moe_transformer.data.vocabulary import learn
from moe_transformer.errors import UserError, suggest
from moe_transformer.registry import NAME
from moe_transformer.tasks import Task

_CYCLE = 10_000
"""The steps after which the order of the parts repeats."""


class MixtureProblem(Problem):
    """A problem that gives only its parts. They share one tokenizer."""

    @abc.abstractmethod
    def parts(self) -> Mapping[str, tuple[Problem, float]]:
        """By name, each problem and its weight, which sets its share of the steps."""

    def tasks(self) -> tuple[Task, ...]:
        return tuple(
            dataclasses.replace(problem.tasks()[0], name=name)
            for name, (problem, _) in self._parts.items()
        )

    def prepare(
        self, tokenizer: Tokenizer | None = None, tasks: Sequence[Task] | None = None
    ) -> Dataset:
        known = {task.name: task for task in tasks or self.tasks()}
        datasets = []
        for name, (problem, _) in self._parts.items():
            if name not in known:
                raise UserError(f"the run has no task {name}. {suggest(name, known)}")
            datasets.append(problem.prepare(tokenizer or ByteTokenizer(), [known[name]]))
        weights = [weight for _, weight in self._parts.values()]
        mixture = _Mixture(self.name, datasets, weights, self.config.train.batch_size)
        mixture.tokenizer = tokenizer or learn(self.config[DataConfig], mixture)
        for dataset in datasets:  # None has tokenised anything yet.
            dataset.tokenizer = mixture.tokenizer
        return mixture

    @functools.cached_property
    def _parts(self) -> Mapping[str, tuple[Problem, float]]:
        if not (parts := self.parts()):
            raise UserError(f"{self.name} has no parts.")
        total = sum(weight for _, weight in parts.values())
        for name, (problem, weight) in parts.items():
            if not (isinstance(name, str) and NAME.fullmatch(name)):
                raise UserError(
                    f"{name!r} cannot name a part: use a letter, then letters, digits and _."
                )
            if isinstance(problem, MixtureProblem):
                raise UserError(f"the part {name} is a mixture too. List its parts instead.")
            if not 0 < total / _CYCLE <= weight < np.inf:
                raise UserError(
                    f"the weight of {name} is {weight}: use 1/{_CYCLE:,} of all, or more."
                )
        return parts


class _Mixture(Dataset):
    def __init__(
        self, name: str, parts: list[Dataset], weights: Sequence[float], batch_size: int
    ) -> None:
        self.name, self._parts, self._batch_size = name, parts, batch_size
        self.tasks = tuple(part.tasks[0] for part in parts)
        self.splits = tuple(s for s in SPLITS if any(s in part.splits for part in parts))
        self._shares_P = np.array(weights) / sum(weights)
        # A part's n-th turn comes at the time (n + 1/2) / share.
        times_PxN = (np.arange(_CYCLE) + 0.5) / self._shares_P[:, None]
        self._turns_N = np.argsort(times_PxN, None, kind="stable")[:_CYCLE] // _CYCLE

    def parts(self) -> Sequence[Dataset]:
        return self._parts

    def fingerprint(self) -> dict[str, str]:
        lines: dict[str, list[str]] = {split: [] for split in self.splits}
        for task, part, share in zip(self.tasks, self._parts, self._shares_P, strict=True):
            for split, line in part.fingerprint().items():
                lines[split].append(f"{task.name}{f' at {share:.6g}' * (split == 'train')}: {line}")
        return {split: "; ".join(parts) for split, parts in lines.items()}

    def sample(self) -> Iterator[str]:
        return itertools.chain.from_iterable(part.sample() for part in self._parts)

    def train_batch(self, examples: range, seq_len: int, seed: int) -> Batch:
        """The rows are those of one step."""
        step = examples.start // self._batch_size
        turn = self._turns_N[step % _CYCLE]
        shift = (self._steps_of(turn, step) - step) * self._batch_size
        own = range(examples.start + shift, examples.stop + shift, examples.step)
        task: Any = self.tasks[turn]
        return self._parts[turn].train_batch(own, seq_len, seed) | {"task": task}

    def epochs(self, examples: int, seq_len: int) -> float:
        """Of the part that has made the most."""
        steps = examples // self._batch_size
        return max(
            part.epochs(self._steps_of(turn, steps) * self._batch_size, seq_len)
            for turn, part in enumerate(self._parts)
        )

    def eval_batches(self, split: str, batch_size: int, seq_len: int) -> Iterator[Batch]:
        raise TypeError("a mixture is evaluated by its parts")

    def counts(self, split: str, seq_len: int) -> Counts:
        raise TypeError("a mixture is evaluated by its parts")

    def _steps_of(self, turn: int, steps: int) -> int:
        """How many of the first `steps` were that part's."""
        cycles, rest = divmod(steps, _CYCLE)
        own_N = self._turns_N == turn
        return cycles * int(own_N.sum()) + int(own_N[:rest].sum())
