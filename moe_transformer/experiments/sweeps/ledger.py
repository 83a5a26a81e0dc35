"""sweep.json: a sweep's definition and its trials, which several workers share under a lock."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import filelock
import pydantic

from moe_transformer.data.cache import write_atomically
from moe_transformer.errors import UserError

LEDGER_FILE = "sweep.json"


class Trial(pydantic.BaseModel):
    name: str
    """Its run directory, in the sweep's."""
    values: dict[str, Any]
    """Of each parameter."""
    quantiles: dict[str, float] = {}
    """What a random or Bayesian search drew them from."""
    state: Literal["running", "finished", "stopped", "failed"] = "running"
    result: float | None = None
    """The metric's last value."""
    rungs: dict[int, float] = {}
    """Its value at each of early termination's iterations."""
    error: str | None = None
    starts: list[int] = []
    """The saved step from which each attempt began."""
    found: dict[str, Any] = {}
    """The steps and the rate that pilot runs gave its candidate."""


class Ledger(pydantic.BaseModel):
    format_version: Literal[1] = 1
    definition: dict[str, Any]
    trials: list[Trial] = []


def read_ledger(out: Path) -> Ledger:
    try:
        return Ledger.model_validate_json((out / LEDGER_FILE).read_bytes())
    except pydantic.ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise UserError(
            f"{out / LEDGER_FILE} is damaged, or is from a later release: {cause}."
        ) from None


@contextlib.contextmanager
def editing(out: Path, definition: dict[str, Any]) -> Iterator[Ledger]:
    """The ledger, or a new one of `definition`. It is stored if the block ends well."""
    with filelock.FileLock(out / ".sweep.lock"):
        ledger = read_ledger(out) if (out / LEDGER_FILE).exists() else Ledger(definition=definition)
        yield ledger
        write_atomically(out / LEDGER_FILE, [ledger.model_dump_json(indent=2).encode(), b"\n"])
