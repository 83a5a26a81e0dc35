"""Lets one process at a time train in a run directory."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from moe_transformer.data.cache import in_bucket
from moe_transformer.errors import UserError

LOCK_FILE = ".lock"


@contextlib.contextmanager
def locked(run_dir: Path, refusal: str = "") -> Iterator[None]:
    """The system releases the lock when its holder dies, so there is never a stale one.

    A bucket has no locks. There the file only marks the folder as a run's.
    """
    if in_bucket(run_dir):
        (run_dir / LOCK_FILE).touch()
        yield
        return
    lock = filelock.FileLock(run_dir / LOCK_FILE, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            refusal
            or f"another process is training in {run_dir}. Stop it, or use another --run-dir."
        ) from None
    try:
        yield
    finally:
        lock.release()
