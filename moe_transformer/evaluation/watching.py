"""`moe eval --watch`: evaluates each checkpoint of a live run once."""

import hashlib
import json
import logging
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from time import sleep
from typing import Any

from moe_transformer.core.config import flatten
from moe_transformer.core.errors import UserError
from moe_transformer.distributed import cluster
from moe_transformer.evaluation.scores import Scores, evaluate
from moe_transformer.evaluation.tasks import evaluate_tasks
from moe_transformer.runs import load, read_metrics
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.runs.early_stopping import has_ended
from moe_transformer.runs.metrics import MetricsLog
from moe_transformer.runs.record import read_record
from moe_transformer.runs.run import stored_run
from moe_transformer.runs.task_scores import EVALUATIONS_FOLDER, flat_scores
from moe_transformer.storage.locks import LOCK_FILE, locked
from moe_transformer.storage.paths import absolute, locate

_log = logging.getLogger(__name__)
POLL_SECONDS = 2.0


def watch(
    run_dir: str | Path,
    split: str = "validation",
    *,
    settings: Mapping[str, Any] | None = None,
    mesh: str | None = None,
    **options: Any,
) -> Iterator[Scores]:
    """The `step` and the scores of each checkpoint that has none yet, until the run is finished.

    They are stored in the run, so a later call goes on from there. `options` go to `evaluate`
    or, if `tasks` is one of them, to `evaluate_tasks`.
    """
    if cluster.size() > 1:
        raise UserError("--watch runs in one process. Start it without --coordinator.")
    read_record(run_dir := stored_run(run_dir))
    has_tasks = "tasks" in options
    usual = (evaluate_tasks if has_tasks else evaluate).__kwdefaults__ or {}
    asked = {key: value for key, value in options.items() if value != usual.get(key)}
    if asked.get("data"):
        asked["data"] = locate(asked["data"])
    asked |= {key: str(value) for key, value in flatten(settings or {}, keep_empty=True).items()}
    folder = run_dir / EVALUATIONS_FOLDER / _name("tasks" if has_tasks else split, asked)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(
        folder / LOCK_FILE, f"another process is making the same evaluation of {run_dir}. Stop it."
    ):
        done = MetricsLog(folder, sys.maxsize)
        seen = {row["step"] for row in read_metrics(folder)}
        _log.info("watching %s; the results go to %s", run_dir, folder)
        while True:
            steps = saved_steps(run_dir)
            if (step := min(set(steps) - seen, default=None)) is None:
                if steps and has_ended(run_dir, steps[-1]):
                    return
                sleep(POLL_SECONDS)
                continue
            seen.add(step)
            try:
                run = load(run_dir, step=step, settings=settings, mesh=mesh)
            except UserError:
                if step in saved_steps(run_dir):
                    raise
                _log.warning("step %d was deleted first. Raise train.keep_checkpoints.", step)
                continue
            if has_tasks:
                scores = flat_scores(evaluate_tasks(run, **options))
            else:
                scores = evaluate(run, split, **options)
            done.write(row := {"step": step, **scores})
            done.sync()
            yield row


def _name(split: str, asked: Mapping[str, Any]) -> str:
    """Other options are another evaluation."""
    if not split.isidentifier():
        raise UserError(f"--split {split} is not the name of a split.")
    text = json.dumps(asked, sort_keys=True, default=lambda path: str(absolute(locate(path))))
    return f"{split}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
