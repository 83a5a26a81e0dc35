"""`moe eval --tasks`: runs EleutherAI's lm-evaluation-harness, and keeps its scores in the run."""

import contextlib
import importlib
import importlib.util
import logging
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.distributed import cluster
from moe_transformer.models.model import body
from moe_transformer.runs import Run
from moe_transformer.runs.record import read_record
from moe_transformer.runs.run import as_run
from moe_transformer.runs.task_scores import add_task_scores, flat_scores

_log = logging.getLogger(__name__)


def evaluate_tasks(
    run: Run | str | Path,
    tasks: str | Sequence[str],
    *,
    include_path: str | Path | None = None,
    limit: int | None = None,
    num_fewshot: int | None = None,
    chat_template: bool = False,
    batch_size: int = 16,
) -> dict[str, dict[str, float]]:
    """Each task's or group's metrics. `include_path` is a folder of task files of your own."""
    harness = require_harness()
    for flag, value, least in (("limit", limit, 1), ("num-fewshot", num_fewshot, 0)):
        if value is not None and value < least:
            raise UserError(f"--{flag} {value}: use {least} or more.")
    names = [name.strip() for name in (tasks.split(",") if isinstance(tasks, str) else tasks)]
    manager, names = _tasks([*filter(None, names)], include_path)
    run, options = as_run(run), {"limit": limit, "num_fewshot": num_fewshot}
    model = harness.HarnessModel(run, batch_size=batch_size)
    from lm_eval import simple_evaluate

    with contextlib.redirect_stdout(sys.stderr):
        try:
            results = simple_evaluate(
                model,
                tasks=names,
                task_manager=manager,
                apply_chat_template=chat_template,
                log_samples=False,
                **options,
            )
        except OSError as error:
            raise UserError(f"a task's data cannot be read: {error}") from None
    scores = {task: own for task, given in results["results"].items() if (own := _numbers(given))}
    changes = Experiment(read_record(run.directory).config).differences(run.config)
    options |= {"chat_template": chat_template or None} | {k: v[1] for k, v in changes.items()}
    if cluster.is_leader() and type(run.model) is body(run.config):
        try:
            given = {key: value for key, value in options.items() if value is not None}
            directions = flat_scores(_directions(scores, results.get("higher_is_better", {})))
            add_task_scores(run.directory, run.step, given, flat_scores(scores), directions)
        except OSError as error:
            _log.warning(f"the scores are not stored in the run: {error}")
    return scores


def require_harness() -> Any:
    if not importlib.util.find_spec("lm_eval"):
        raise UserError(
            "tasks need lm-evaluation-harness, which is the extra [eval]. In a clone, run "
            "pip install '.[eval]'."
        )
    return importlib.import_module("moe_transformer.evaluation.harness")


def harness_command() -> None:
    """`moe-lm-eval`: the harness's own command, which finds no plug-in by itself."""
    try:
        require_harness()
        importlib.import_module("lm_eval.__main__").cli_evaluate()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def _tasks(patterns: list[str], include_path: str | Path | None) -> tuple[Any, list[str]]:
    """Listing the harness's own thousands takes a while, so it is done only if they are needed."""
    from lm_eval.tasks import TaskManager

    if not patterns:
        raise UserError("--tasks names no task.")
    if include_path and not Path(include_path).is_dir():
        raise UserError(f"--include-path {include_path} is not a folder.")
    folder = include_path and str(include_path)
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(patterns) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=folder)
    names = []
    for pattern in patterns:
        if not (found := manager.match_tasks([pattern])):
            hint = suggest(pattern, manager.all_tasks)
            hint = hint if hint.endswith("?") else "`moe-lm-eval ls tasks` lists them."
            raise UserError(f"the harness has no task {pattern}. {hint} Yours need --include-path.")
        names += found
    return manager, names


def _directions(
    scores: dict[str, dict[str, float]], higher_is_better: dict[str, dict[str, bool | None]]
) -> dict[str, dict[str, bool]]:
    """The harness gives a direction for a metric, whatever its filter, and none for its error."""
    directions: dict[str, dict[str, bool]] = {task: {} for task in scores}
    for task, metrics in scores.items():
        for key in metrics:
            if (direction := higher_is_better.get(task, {}).get(key.partition(",")[0])) is not None:
                directions[task][key] = direction
    return directions


def _numbers(results: dict[str, Any]) -> dict[str, float]:
    """The harness names each METRIC,FILTER."""
    return {
        key.removesuffix(",none"): float(value)
        for key, value in results.items()
        if "," in key and isinstance(value, int | float) and math.isfinite(value)
    }
