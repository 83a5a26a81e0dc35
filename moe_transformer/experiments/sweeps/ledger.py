"""sweep.json: a sweep's definition and its trials, which several workers share under a lock."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from moe_transformer.core.errors import UserError
from moe_transformer.storage.locks import locked
from moe_transformer.storage.writing import write_atomically

LEDGER_FILE = "sweep.json"
FOLDER_NAME = r"[\w-][\w.-]*"
"""The pattern of a trial's name, which keeps its files inside the sweep's folder."""
PilotSetting = Literal["train.steps", "train.learning_rate", "train.eval_every", "train.log_every"]


class Trial(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(pattern=f"^{FOLDER_NAME}$")]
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
    """For each attempt, how many steps its run and the pilots had saved when it began."""
    found: dict[PilotSetting, int | float] = {}
    """The steps and the rate that pilot runs gave its candidate."""
    test: dict[str, float] = {}
    """On a ladder, its scores on the test split, if there is one."""


def candidate(values: Mapping[str, Any]) -> dict[str, Any]:
    """A trial's values without the seed."""
    return {key: value for key, value in values.items() if key != "train.seed"}


class Ledger(pydantic.BaseModel):
    format_version: Literal[1] = 1
    definition: dict[str, Any]
    trials: list[Trial] = []


def read_ledger(out: Path) -> Ledger:
    try:
        return Ledger.model_validate_json((out / LEDGER_FILE).read_bytes())
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise UserError(
            f"{out / LEDGER_FILE} is damaged, or is from a later release: {cause}."
        ) from None


@contextlib.contextmanager
def editing(out: Path, definition: dict[str, Any]) -> Iterator[Ledger]:
    """The ledger, or a new one of `definition`. It is stored if the block ends well."""
    with locked(out / ".sweep.lock"):
        ledger = read_ledger(out) if (out / LEDGER_FILE).exists() else Ledger(definition=definition)
        yield ledger
        write_atomically(out / LEDGER_FILE, [ledger.model_dump_json(indent=2).encode(), b"\n"])
