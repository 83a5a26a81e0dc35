"""Mirrors a run to wandb. metrics.jsonl stays the record, so no failure here stops training."""

import contextlib
import logging
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moe_transformer.core.config import flatten
from moe_transformer.core.errors import UserError
from moe_transformer.data import Dataset
from moe_transformer.distributed import cluster
from moe_transformer.runs import Run, read_metrics
from moe_transformer.runs.metrics import Row
from moe_transformer.runs.record import Record
from moe_transformer.storage.paths import is_remote
from moe_transformer.storage.writing import write_atomically
from moe_transformer.training.logging.samples import samples

_log = logging.getLogger(__name__)
ID_FILE = "wandb_id"
MAX_BINS = 512  # wandb's limit.
TIMEOUT_SECONDS = 30


def require_mode(mode: str | None) -> None:
    if mode not in (None, "online", "offline"):
        raise UserError(f"--wandb {mode}: use online or offline.")


class Tracker:
    """With no `mode` it does nothing. Every process calls it, and the leader talks to wandb."""

    def __init__(self, mode: str | None, run_dir: Path, record: Record) -> None:
        self._mode, self._run_dir = mode, run_dir
        self._client: Any = None
        self._is_working = False
        if mode and cluster.is_leader():
            with self._guarded():
                self._start(record)

    def log(self, row: Row) -> None:
        if self._is_working:
            with self._guarded():
                self._client.log({key: _shown(value) for key, value in row.items()})

    def log_samples(self, run: Run, dataset: Dataset) -> None:
        if not (self._mode and cluster.from_leader(self._is_working)):
            return
        with self._guarded():
            for name, part in dataset.parts_by_name().items():
                key = "samples" if part is dataset else f"samples/{name}"
                if "validation" in part.splits and not part.objective:
                    rows = [{"input": a, "output": b} for a, b in samples(run, part)]
                    self.log_table(run.step, key, rows)

    def log_table(self, step: int, key: str, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            self.log({"step": step, key: _Table(rows)})

    def close(self, failed: bool) -> None:
        if self._client:
            with self._guarded():
                self._client.finish(exit_code=int(failed))

    def _start(self, record: Record) -> None:
        import wandb

        path = self._run_dir / ID_FILE
        is_new = not path.exists()
        # A sweep's agent names the run.
        name = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        name = name if is_new else path.read_text().strip()
        mode: Any = self._mode
        waits: Any = dict.fromkeys(("init_timeout", "finish_timeout"), TIMEOUT_SECONDS)
        self._client = wandb.init(
            id=name,
            resume="allow" if mode == "online" else None,
            mode=mode,
            name=os.environ.get("WANDB_NAME") or self._run_dir.name,
            project=os.environ.get("WANDB_PROJECT") or "moe-transformer",
            dir=tempfile.gettempdir() if is_remote(self._run_dir) else self._run_dir,
            config={"problem": record.problem, **flatten(record.config)},
            reinit="create_new",
            settings=wandb.Settings(console="off", login_timeout=TIMEOUT_SECONDS, **waits),
        )
        # wandb's own step cannot go back, as that of a run that resumes after a kill does.
        self._client.define_metric("*", step_metric="step")
        self._is_working = True
        if is_new:
            write_atomically(path, [name.encode()])
            for row in read_metrics(self._run_dir):
                self.log(row)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The client, its service and the network raise many kinds.
            self._is_working = False
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            _log.warning("wandb failed (%s). Training goes on, and logs to metrics.jsonl.", cause)


class _Table(tuple[Mapping[str, Any], ...]):
    """Rows with the same keys."""


def _shown(value: Any) -> Any:
    """A list is the experts' load."""
    import wandb

    if isinstance(value, _Table):
        return wandb.Table(columns=list(value[0]), data=[[*map(_shown, r.values())] for r in value])
    if isinstance(value, np.ndarray):
        return wandb.Image(value)
    if isinstance(value, list):
        edges = np.append(np.arange(0, len(value), -(-len(value) // MAX_BINS)), len(value))
        return wandb.Histogram(np_histogram=(np.add.reduceat(value, edges[:-1]), edges))
    return value
