"""Goes back to an earlier checkpoint when the newest is damaged."""

import logging
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from moe_transformer.distributed import cluster
from moe_transformer.runs.checkpoints import (
    CHECKPOINTS_FOLDER,
    DamagedCheckpoint,
    copy_checkpoint,
    saved_steps,
)
from moe_transformer.runs.metrics import METRICS_FILE
from moe_transformer.storage.paths import is_remote
from moe_transformer.storage.writing import remove

_log = logging.getLogger(__name__)
_T = TypeVar("_T")
DAMAGED_FOLDER = "damaged"


def newest_readable(run_dir: Path, newest: int, read: Callable[[int], _T]) -> tuple[int, _T]:
    """The latest step up to `newest` that can be read, and what `read` makes of it.

    A cluster's processes could disagree on an error, and a bucket's may pass. Both go back only
    from damage that a checksum proves.
    """
    needs_proof = cluster.size() > 1 or is_remote(run_dir)
    errors: list[DamagedCheckpoint] = []
    for step in [newest, *(step for step in reversed(saved_steps(run_dir)) if step < newest)]:
        try:
            found = read(step)
        except DamagedCheckpoint as error:
            if needs_proof and not error.is_proven:
                raise
            errors.append(error.with_traceback(None))  # Its frames hold what was read.
            continue
        for skipped in errors:
            _log.warning("%s. That of step %d is used.", skipped.fault, step)
        return step, found
    raise errors[0]


def set_aside_after(run_dir: Path, step: int) -> None:
    """Moves the later checkpoints out of training's way, with a copy of the metrics so far."""
    with cluster.together():
        if cluster.is_leader():
            _move(run_dir, step, run_dir / DAMAGED_FOLDER / f"after_{step}_{uuid.uuid4().hex[:8]}")


def _move(run_dir: Path, step: int, folder: Path) -> None:
    folder.mkdir(parents=True)
    if (run_dir / METRICS_FILE).exists():
        (folder / METRICS_FILE).write_bytes((run_dir / METRICS_FILE).read_bytes())
    for later in (saved for saved in saved_steps(run_dir) if saved > step):
        source = run_dir / CHECKPOINTS_FOLDER / str(later)
        if is_remote(run_dir):  # It cannot rename.
            copy_checkpoint(run_dir, later, folder)
            remove(source)
        else:
            source.rename(folder / str(later))
    _log.warning("what came after step %d is now in %s.", step, folder)
