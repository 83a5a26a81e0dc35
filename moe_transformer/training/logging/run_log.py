"""Sends each row of a run to metrics.jsonl, to wandb and to the terminal."""

import contextlib
import logging
from pathlib import Path

from moe_transformer.distributed import cluster
from moe_transformer.runs.metrics import MetricsLog, Row
from moe_transformer.runs.record import Record
from moe_transformer.training.logging.progress import Progress
from moe_transformer.training.logging.summary import headline
from moe_transformer.training.logging.tracking import Tracker

_log = logging.getLogger(__name__)


class RunLog(contextlib.ExitStack):
    """Every process of a cluster calls it alike, and only the leader writes."""

    def __init__(
        self, run_dir: Path, record: Record, step: int, stop: int, wandb: str | None
    ) -> None:
        super().__init__()
        with cluster.together():
            self._file = MetricsLog(run_dir, step) if cluster.is_leader() else None
        if self._file:  # The rows before a divergence must reach a bucket too.
            self.callback(self._file.close)
        self.last_counted = cluster.from_leader(self._file.last_counted if self._file else {})
        self.tracker, self.progress = Tracker(wandb, run_dir, record), Progress(step, stop)
        self.push(lambda kind, *_: self.tracker.close(failed=kind is not None))

    @property
    def last(self) -> Row:
        """The leader's newest row. The other processes have none."""
        return self._file.last if self._file else {}

    def write(self, row: Row) -> None:
        if not self._file:
            return
        self._file.write(row)
        self.tracker.log(row)
        if "eval/loss" in row:
            _log.info(f"step {row['step']}  validation {headline(row, 'eval/')}")
        else:
            self.progress.update(row)

    def sync(self) -> None:
        if self._file:
            self._file.sync()
