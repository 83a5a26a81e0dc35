"""Follows one trial's metric, and stops it at the first of Hyperband's rungs where it is behind."""

from pathlib import Path

from moe_transformer.experiments.sweeps.definition import Definition
from moe_transformer.experiments.sweeps.ledger import read_ledger
from moe_transformer.runs import read_metrics
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.runs.metrics import Row


class Rungs:
    """Reads the rows that the trial has stored, so that no stop lets it slip past a rung."""

    def __init__(self, definition: Definition, run_dir: Path, steps: int) -> None:
        self._definition, self._run_dir = definition, run_dir
        stopping = definition.early_terminate
        self._iterations = stopping.rungs() if stopping else set()
        # The rungs before the checkpoint have been passed, and a last step ends the trial anyway.
        self._open_steps = range(max(saved_steps(run_dir), default=0), steps)
        self._last_step: int | None = None
        self.values: list[float] = []
        """The metric at each iteration, up to the one that stopped the trial."""
        self.is_behind = False

    def stop_when(self, row: Row) -> bool:
        # Only once the first row comes has resuming settled which of the earlier ones stay.
        for each in read_metrics(self._run_dir) if self._last_step is None else [row]:
            self._add(each)
        return self.is_behind

    def catch_up(self) -> None:
        """Reads the rows that training did not show, as when it had no step left to take."""
        for row in read_metrics(self._run_dir):
            if self._last_step is None or row["step"] > self._last_step:
                self._add(row)

    def reached(self) -> dict[int, float]:
        return {i: value for i, value in enumerate(self.values, 1) if i in self._iterations}

    def _add(self, row: Row) -> None:
        from moe_transformer.experiments.sweeps.search import falls_behind

        self._last_step, value = row["step"], row.get(self._definition.metric.name)
        if value is None or self.is_behind:
            return
        self.values.append(value)
        if len(self.values) in self._iterations and row["step"] in self._open_steps:
            trials = read_ledger(self._run_dir.parent).trials
            others = [trial for trial in trials if trial.name != self._run_dir.name]
            self.is_behind = falls_behind(self._definition, len(self.values), value, others)
