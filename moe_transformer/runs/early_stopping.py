"""Which of a run's evaluations is the best."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from moe_transformer.core.config import Experiment
from moe_transformer.runs.metrics import read_metrics
from moe_transformer.runs.record import read_record


class EarlyStopping:
    """By `train.best_metric`. It follows from metrics.jsonl, so a resumed run has the same."""

    def __init__(self, train: Any, costs: list[Any]) -> None:
        self._train, self.costs = train, costs
        """For each evaluation in order, a number that is best when lowest, and the step."""

    @classmethod
    def read(cls, run_dir: Path, train: Any, last_step: int) -> Self:
        early_stopping, first = cls(train, []), read_record(run_dir).first_step()
        for row in read_metrics(run_dir):
            if "eval/loss" in row and first <= row["step"] <= last_step:
                early_stopping.add(row)
        return early_stopping

    def add(self, row: Mapping[str, Any]) -> None:
        """A mixture's accuracy is the mean of its parts'."""
        shares = [v for k, v in row.items() if k.startswith("eval/") and k.endswith("/accuracy")]
        cost = row["eval/loss"] if self._train.best_metric == "loss" else -statistics.mean(shares)
        self.costs.append([cost, row["step"]])

    def best(self) -> int | None:
        """Its step: the earliest, in a tie."""
        return min(self.costs)[1] if self.costs else None

    def is_out_of_patience(self) -> bool:
        """An evaluation that only a stop brought about uses none up."""
        best, train = self.best() or 0, self._train
        later = [step for _, step in self.costs if step > best]
        return bool(train.patience) and train.patience <= sum(
            s % train.eval_every == 0 for s in later
        )


def has_ended(run_dir: Path, step: int | None = None) -> bool:
    """Whether the schedule or the patience is used up at `step`, by default the last logged."""
    train = Experiment({"train": read_record(run_dir).config["train"]}).train
    step = max((row["step"] for row in read_metrics(run_dir)), default=0) if step is None else step
    return step >= train.steps or EarlyStopping.read(run_dir, train, step).is_out_of_patience()
