"""Goes back to an earlier checkpoint when the newest is damaged."""

import logging
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from moe_transformer.data.cache import in_bucket
from moe_transformer.distributed import cluster
from moe_transformer.runs.checkpoints import CHECKPOINTS_FOLDER, DamagedCheckpoint, saved_steps
from moe_transformer.runs.metrics import METRICS_FILE

_log = logging.getLogger(__name__)
_T = TypeVar("_T")
DAMAGED_FOLDER = "damaged"


def newest_readable(run_dir: Path, newest: int, read: Callable[[int], _T]) -> tuple[int, _T]:
    """The latest step up to `newest` that can be read, and what `read` makes of it.

    A cluster's processes could disagree on it, and a bucket's error may pass. Both only raise.
    """
    if cluster.size() > 1 or in_bucket(run_dir):
        return newest, read(newest)
    errors: list[DamagedCheckpoint] = []
    for step in [newest, *(step for step in reversed(saved_steps(run_dir)) if step < newest)]:
        try:
            found = read(step)
        except DamagedCheckpoint as error:
            errors.append(error.with_traceback(None))  # Its frames hold what was read.
            continue
        for skipped in errors:
            _log.warning("%s. That of step %d is used.", skipped.fault, step)
        return step, found
    raise errors[0]


def set_aside_after(run_dir: Path, step: int) -> None:
    """Moves the later checkpoints out of training's way, with a copy of the metrics so far."""
    (run_dir / DAMAGED_FOLDER).mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"after_{step}_", dir=run_dir / DAMAGED_FOLDER))
    if (run_dir / METRICS_FILE).exists():
        shutil.copy(run_dir / METRICS_FILE, folder)
    for later in (str(saved) for saved in saved_steps(run_dir) if saved > step):
        (run_dir / CHECKPOINTS_FOLDER / later).rename(folder / later)
    _log.warning("what came after step %d is now in %s.", step, folder)
