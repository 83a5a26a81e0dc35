"""Several sources of one task, mixed by weight within every batch."""

import abc
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from moe_transformer.core.batch import Batch
from moe_transformer.core.errors import UserError
from moe_transformer.core.ramp import Ramp
from moe_transformer.core.tasks import Task
from moe_transformer.data.blends.parts import DatasetOfParts, ProblemOfParts
from moe_transformer.data.problem import Dataset, Problem
from moe_transformer.data.tokenizers.tokenizer import ByteTokenizer, Tokenizer

Weight = float | Mapping[int, float]
_UNITS = 2**20
"""Shares are whole numbers of 1 / this, so that no rounding decides a row."""


class BlendProblem(ProblemOfParts):
    """A problem that gives only its sources. They share one tokenizer and one task."""

    @abc.abstractmethod
    def parts(self) -> Mapping[str, tuple[Problem, Weight]]:
        """Returns each problem by name, with a weight that sets its share of the rows.

        `{0: 0.9, 8000: 0.5}` is 0.9 at first, and 0.5 after 8,000 steps. Before its first, it is 0.
        """

    def tasks(self) -> tuple[Task, ...]:
        tasks = [(name, problem.tasks()[0]) for name, (problem, _) in self._parts.items()]
        (first, task), *others = tasks
        for name, other in others:
            if other != task:
                raise UserError(
                    f"a blend has one task, and {first} ({task.kinds}) and {name} ({other.kinds}) "
                    "differ. Use --problem mixture."
                )
        return (task,)

    def prepare(
        self, tokenizer: Tokenizer | None = None, tasks: Sequence[Task] | None = None
    ) -> Dataset:
        shared_task = self.fitting(tasks)
        parts = {
            name: problem.prepare(tokenizer or ByteTokenizer(), shared_task)
            for name, (problem, _) in self._parts.items()
        }
        phases = _phases({name: weight for name, (_, weight) in self._parts.items()})
        blend = _Blend(self.name, parts, phases, Ramp(self.config.train))
        return self._share_tokenizer(blend, tokenizer)

    def _check_weights(self, weights: Mapping[str, Weight]) -> None:
        _phases(weights)


def weights_until(fingerprint: str, done: int) -> str:
    """Returns a fingerprint without a blend's weights that apply only after `done` steps."""
    phase = re.compile(r" \| after (\d+) steps: [\d. ]*\d")
    return phase.sub(lambda match: match[0] if int(match[1]) < done else "", fingerprint)


def _phases(weights: Mapping[str, Weight]) -> dict[int, list[int]]:
    """Returns the sources' shares in units, from each step at which they change."""
    schedules = {
        name: dict(weight) if isinstance(weight, Mapping) else {0: weight}
        for name, weight in weights.items()
    }
    for name, weight_by_step in schedules.items():
        if not weight_by_step:
            raise UserError(f"the weight of {name} is empty. Give a number, or numbers by step.")
    phases: dict[int, list[int]] = {}
    now = dict.fromkeys(schedules, 0.0)
    for step in sorted({0}.union(*schedules.values())):
        now |= {name: by_step[step] for name, by_step in schedules.items() if step in by_step}
        for name, weight in now.items():
            if step < 0 or not 0 <= weight < math.inf:
                raise UserError(f"the weight of {name} is {weight} at step {step}: use 0 or more.")
        if not (total := sum(now.values())):
            raise UserError(f"after {step} steps, every weight of the blend is 0.")
        units = [max(round(_UNITS * weight / total), int(weight > 0)) for weight in now.values()]
        if [units] != list(phases.values())[-1:]:
            phases[step] = units
    return phases


def _apportioned(rows_N: np.ndarray, units: list[int]) -> np.ndarray:
    """Returns [N, P]: how many of so many first rows are each source's. No count ever falls.

    Each source takes its share of what the smaller ones left, so the small ones are the most even.
    """
    counts_NxP, left = np.zeros((len(rows_N), len(units)), np.int64), sum(units)
    for part in np.argsort(units, kind="stable"):
        counts_NxP[:, part] = (rows_N * units[part] + left // 2) // left
        rows_N, left = rows_N - counts_NxP[:, part], left - units[part]
    return counts_NxP


class _Blend(DatasetOfParts):
    def __init__(
        self, name: str, parts: dict[str, Dataset], phases: dict[int, list[int]], ramp: Ramp
    ) -> None:
        super().__init__(name, parts)
        self.tasks, self._phases, self._ramp = self._parts[0].tasks, phases, ramp
        (first, first_part), *others = parts.items()
        self.fields = first_part.fields
        for other, part in others:
            if part.fields != self.fields:
                raise UserError(
                    f"a blend's sources share their batches, and {first} and {other} have "
                    "different fields. Use --problem mixture."
                )

    def fingerprint(self) -> dict[str, str]:
        by_split: dict[str, list[str]] = {split: [] for split in self.splits}
        for name, part in self._named.items():
            for split, line in part.fingerprint().items():
                by_split[split].append(f"{name}: {line}")
        lines = {split: "; ".join(parts) for split, parts in by_split.items()}
        if "train" in lines:
            for step, units in self._phases.items():
                shares = " ".join(f"{unit / _UNITS:.7f}" for unit in units)
                lines["train"] += f" | after {step} steps: {shares}"
        return lines

    def train_batch(self, examples: range, seq_len: int, seed: int) -> Batch:
        """Returns the rows with `sources`, [B, P], which is 1 for each row's source."""
        if examples.step != 1:
            rows = [self.train_batch(range(r, r + 1), seq_len, seed) for r in examples]
            return _joined(rows, np.arange(len(rows)))
        before_NxP = self._taken(np.arange(examples.start, examples.stop + 1))
        sources_BxP = np.diff(before_NxP, axis=0)
        spans = zip(self._parts, before_NxP[0].tolist(), before_NxP[-1].tolist(), strict=True)
        batches = [part.train_batch(range(a, b), seq_len, seed) for part, a, b in spans if a < b]
        places_B = np.argsort(np.argsort(sources_BxP.argmax(1), kind="stable"))
        return _joined(batches, places_B) | {"sources": sources_BxP.astype(np.float32)}

    def epochs(self, examples: int, seq_len: int) -> float:
        """Returns the epochs of the source that has made the most."""
        by_source = self.source_metrics(range(examples), seq_len)
        return max(figures["epochs"] for figures in by_source.values())

    def source_metrics(self, examples: range, seq_len: int) -> dict[str, dict[str, float]]:
        before, after = self._taken(np.array([examples.start, examples.stop])).tolist()
        return {
            name: {"share": (b - a) / max(len(examples), 1), "epochs": part.epochs(b, seq_len)}
            for (name, part), a, b in zip(self._named.items(), before, after, strict=True)
        }

    def _taken(self, rows_N: np.ndarray) -> np.ndarray:
        """Returns [N, P]: how many of the run's first so many rows are each source's."""
        starts = [self._ramp.before(step) for step in self._phases]
        spans = zip(starts, [*starts[1:], 2**62], self._phases.values(), strict=True)
        return np.sum([_apportioned(rows_N.clip(a, b) - a, units) for a, b, units in spans], 0)


def _joined(batches: list[Any], places_B: np.ndarray) -> Any:
    return {key: np.concatenate([batch[key] for batch in batches])[places_B] for key in batches[0]}
