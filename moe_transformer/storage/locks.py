"""Lets one process at a time write in a place."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from moe_transformer.core.errors import UserError
from moe_transformer.storage.paths import is_remote

LOCK_FILE = ".lock"


class Busy(UserError):
    """Another process holds the lock."""


@contextlib.contextmanager
def locked(file: Path, refusal: str | None = None) -> Iterator[None]:
    """Holds a lock on `file`. It waits for another holder or, given a `refusal`, raises `Busy`.

    The system releases a lock when its holder dies, so there is never a stale one. A bucket has
    no locks, so there it only makes the file.
    """
    if is_remote(file):
        file.touch()
        yield
        return
    lock = filelock.FileLock(file, blocking=refusal is None)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise Busy(refusal) from None
    try:
        yield
    finally:
        lock.release()
