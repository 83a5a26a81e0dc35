"""Several problems for one model. Each step trains on one of them."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from moe_transformer.core.batch import Batch
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.ramp import Ramp
from moe_transformer.core.tasks import Task
from moe_transformer.data.blends.parts import DatasetOfParts, ProblemOfParts
from moe_transformer.data.problem import Dataset, Problem
from moe_transformer.data.tokenizers.tokenizer import ByteTokenizer, Tokenizer

_CYCLE = 10_000
"""The steps after which the order of the parts repeats."""


class MixtureProblem(ProblemOfParts):
    """A problem that gives only its parts. They share one tokenizer."""

    @abc.abstractmethod
    def parts(self) -> Mapping[str, tuple[Problem, float]]:
        """Returns each problem by name, with a weight that sets its share of the steps."""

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
        mixture = _Mixture(self.name, datasets, weights, Ramp(self.config.train))
        return self._share_tokenizer(mixture, tokenizer)

    def _check_weights(self, weights: Mapping[str, float]) -> None:
        for name, weight in weights.items():
            if not 0 < sum(weights.values()) / _CYCLE <= weight < np.inf:
                raise UserError(
                    f"the weight of {name} is {weight}: use 1/{_CYCLE:,} of all, or more."
                )


class _Mixture(DatasetOfParts):
    def __init__(
        self, name: str, parts: list[Dataset], weights: Sequence[float], ramp: Ramp
    ) -> None:
        super().__init__(name, {part.tasks[0].name: part for part in parts})
        self.tasks, self._ramp = tuple(part.tasks[0] for part in parts), ramp
        self._shares_P = np.array(weights) / sum(weights)
        # A part's n-th turn comes at the time (n + 1/2) / share.
        times_PxN = (np.arange(_CYCLE) + 0.5) / self._shares_P[:, None]
        self._turns_N = np.argsort(times_PxN, None, kind="stable")[:_CYCLE] // _CYCLE

    def fingerprint(self) -> dict[str, str]:
        lines: dict[str, list[str]] = {split: [] for split in self.splits}
        for task, part, share in zip(self.tasks, self._parts, self._shares_P, strict=True):
            for split, line in part.fingerprint().items():
                label = f"{task.name} at {share:.6g}" if split == "train" else task.name
                lines[split].append(f"{label}: {line}")
        return {split: "; ".join(parts) for split, parts in lines.items()}

    def train_batch(self, examples: range, seq_len: int, seed: int) -> Batch:
        """Returns rows of one step, from the part whose turn it is."""
        step = self._ramp.step_of(examples.start)
        turn = self._turns_N[step % _CYCLE]
        shift = self._rows_of(turn, step) - self._ramp.before(step)
        places = range(examples.start + shift, examples.stop + shift, examples.step)
        return self._parts[turn].train_batch(places, seq_len, seed) | {"task": self.tasks[turn]}

    def epochs(self, examples: int, seq_len: int) -> float:
        """Returns the epochs of the part that has made the most."""
        steps = self._ramp.step_of(examples)
        return max(
            part.epochs(self._rows_of(turn, steps), seq_len)
            for turn, part in enumerate(self._parts)
        )

    def _rows_of(self, turn: int, steps: int) -> int:
        """Returns how many rows of the first `steps` were that part's."""
        return sum(
            (self._steps_of(turn, phase.stop) - self._steps_of(turn, phase.start)) * size
            for phase, size in self._ramp.phases(steps)
        )

    def _steps_of(self, turn: int, steps: int) -> int:
        """Returns how many of the first `steps` were that part's."""
        cycles, rest = divmod(steps, _CYCLE)
        is_its_turn_N = self._turns_N == turn
        return cycles * int(is_its_turn_N.sum()) + int(is_its_turn_N[:rest].sum())
