"""How a promise compares arrays, and puts a failure into words."""

import contextlib
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from moe_transformer.core.errors import UserError

TOLERANCE = 1e-4
"""A share of an array's largest value. Sorting tokens reorders sums, so equality is too strict."""


class Broken(Exception):
    """The case in which a promise fails. A crash never confirms a declared break."""

    def __init__(self, words: str, crashed: bool = False):
        super().__init__(words)
        self.crashed = crashed


class Untested(Exception):
    """Why a promise cannot be tested on this machine."""


@contextlib.contextmanager
def case(words: str = "") -> Iterator[None]:
    """Turns any exception into `Broken`, and adds these words to it."""
    suffix = f", {words}" if words else ""
    try:
        yield
    except Untested:
        raise
    except Broken as broken:
        raise Broken(f"{broken}{suffix}", broken.crashed) from broken
    except Exception as error:
        deliberate = isinstance(error, UserError | NotImplementedError)
        raise Broken(_describe(error) + suffix, crashed=not deliberate) from error


def differs(expected: np.ndarray, found: np.ndarray, floor: float = 0) -> np.ndarray:
    """Where `found` is off by more than rounding, at a scale of at least `floor`. NaN is off."""
    if not np.issubdtype(expected.dtype, np.floating):
        return expected != found
    return ~(np.abs(expected - found) <= TOLERANCE * np.abs(expected).max(initial=floor))


def first_change(expected_LxO: np.ndarray, found_LxO: np.ndarray) -> int | None:
    """The first position whose output differs."""
    changed = np.flatnonzero(differs(expected_LxO, found_LxO).any(-1))
    return int(changed[0]) if changed.size else None


def require_same(expected_LxO: np.ndarray, found_LxO: np.ndarray, what_happened: str) -> None:
    if (position := first_change(expected_LxO, found_LxO)) is not None:
        raise Broken(f"position {position} {what_happened}")


def _describe(error: Exception) -> str:
    """The message's first line, and the last place outside Python's libraries that it passed."""
    message = str(error).strip().partition("\n")[0].rstrip(".")
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([f for f in frames if not f.filename.startswith(libraries)] or frames)[-1]
    where = f"{Path(frame.filename).name}, line {frame.lineno}"
    return f"{type(error).__name__}{': ' if message else ''}{message} ({where})"
