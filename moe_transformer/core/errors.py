"""Errors that the command line prints as one message, without a traceback."""

import difflib
import errno
import os
import re
from collections.abc import Iterable

# A Path leaves a URL one slash. A password may hold / and @, and a port is no password.
_USER = re.compile(r"(\b[a-z][a-z0-9+.-]+://?)(?:[^\s/:]*:(?!\d+/)\S*|[^\s/]+)@", re.I)
# Elsewhere than on the web, ? is also a wildcard, so there a query must start with NAME=.
_QUERY = re.compile(
    r"(\bhttps?://?[^\s?#]*[?#]|\b[a-z][a-z0-9+.-]+://?\S*?[?#](?=[\w.%-]+=))\S*[^\s.,:;)'\"]", re.I
)


def without_secrets(text: str) -> str:
    """Returns a location or a message with each URL's user, password and query as ***."""
    return _QUERY.sub(r"\1***", _USER.sub(r"\1***@", text))


class _ShownError(Exception):
    """Its message is for people and logs, so it holds no URL's secrets."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(arg) if isinstance(arg, str) else arg for arg in args))


class UserError(_ShownError, ValueError):
    """A mistake in a command, a config or an input file. The command line exits 2."""


class TrainingError(_ShownError, RuntimeError):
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
