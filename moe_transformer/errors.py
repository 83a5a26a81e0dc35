"""Errors that the command line prints as one message, without a traceback."""

import difflib
import errno
import os
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a command, a config or an input file. The command line exits 2."""


class TrainingError(RuntimeError):
    """A run that began and cannot go on. The command line exits 1."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """The sentence that follows "no such name": the nearest valid name, or else the choices."""
    names = sorted(valid)
    if close := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."


def is_disk_full(error: BaseException | None) -> bool:
    """Whether that brought `error` about. TensorStore says so only in a ValueError's text."""
    words = map(os.strerror, (errno.ENOSPC, errno.EDQUOT))
    if error is None or any(text in str(error) for text in words):
        return error is not None
    return is_disk_full(error.__cause__ or error.__context__)
