"""evaluations/tasks.jsonl: the scores on the harness's tasks, each with its step and options."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from moe_transformer.core.errors import UserError
from moe_transformer.storage.locks import LOCK_FILE, locked
from moe_transformer.storage.writing import write_atomically

EVALUATIONS_FOLDER = "evaluations"
_FILE = "tasks.jsonl"
_T = TypeVar("_T")


def flat_scores(scores: Mapping[str, Mapping[str, _T]]) -> dict[str, _T]:
    return {f"eval/{task}/{key}": v for task, own in scores.items() for key, v in own.items()}


def add_task_scores(
    run_dir: Path,
    step: int,
    options: Any,
    scores: Mapping[str, float],
    higher_is_better: Mapping[str, bool],
) -> None:
    """`higher_is_better` has the keys of those `scores` whose direction is known."""
    row = {"step": step, "options": options, "higher_is_better": higher_is_better, **scores}
    (folder := run_dir / EVALUATIONS_FOLDER).mkdir(exist_ok=True)
    with locked(folder / LOCK_FILE):
        rows = [*read_task_scores(run_dir), row]
        write_atomically(folder / _FILE, (json.dumps(row).encode() + b"\n" for row in rows))


def read_task_scores(run_dir: Path) -> list[dict[str, Any]]:
    """In the order in which they were made."""
    path = run_dir / EVALUATIONS_FOLDER / _FILE
    try:
        return [*map(json.loads, path.read_bytes().splitlines())] if path.exists() else []
    except ValueError:
        raise UserError(f"{path} is damaged. Mend it, or delete it and evaluate again.") from None
