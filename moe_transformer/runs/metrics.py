"""metrics.jsonl: one JSON object for each logged step."""

import contextlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_transformer.core.errors import UserError
from moe_transformer.storage.paths import is_remote, run_path
from moe_transformer.storage.writing import write_atomically

_log = logging.getLogger(__name__)
METRICS_FILE = "metrics.jsonl"
UPLOAD_SECONDS = 60
Row = dict[str, Any]


def read_metrics(run_dir: str | Path) -> Iterator[Row]:
    """The logged rows, in step order. A last line that is still being written is left out."""
    return _rows(run_path(run_dir) / METRICS_FILE, quiet=True)


class MetricsLog:
    """Writes the rows after `step`, and forgets any that a killed run logged past it.

    It only appends, so a row that grows is written again, and `close` leaves one line a step.
    A bucket cannot append, so there the lines go to a local file, which is uploaded now and then.
    """

    def __init__(self, run_dir: Path, step: int) -> None:
        self._run_dir = self._folder = run_dir
        self._at_close = contextlib.ExitStack()
        if is_remote(run_dir):
            self._folder = Path(self._at_close.enter_context(tempfile.TemporaryDirectory()))
        self.last: Row = {"step": -1}
        self.last_counted: Row = {}
        """Of the rows that were there, the last with `tokens`."""

        def kept() -> Iterator[bytes]:
            for row in _rows(run_dir / METRICS_FILE, quiet=False):
                if row["step"] <= step:
                    self.last = row
                    self.last_counted = row if "tokens" in row else self.last_counted
                    yield _line(row)

        write_atomically(self._folder / METRICS_FILE, kept())
        self._has_repeats = False
        self.sync()

    def write(self, row: Row) -> None:
        """Adds a row. One for the last step joins that step's row."""
        joins = row["step"] == self.last["step"]
        self._has_repeats |= joins
        self.last = self.last | row if joins else row
        with (self._folder / METRICS_FILE).open("ab") as file:
            file.write(_line(self.last))
        if is_remote(self._run_dir) and time.monotonic() - self._synced > UPLOAD_SECONDS:
            self.sync()

    def sync(self) -> None:
        """Rows must be stored before the checkpoint that follows them is."""
        if is_remote(self._run_dir):
            copy_metrics(self._folder, self.last["step"], self._run_dir)
        else:
            with (self._folder / METRICS_FILE).open("ab") as file:
                os.fsync(file.fileno())
        self._synced = time.monotonic()

    def close(self) -> None:
        with self._at_close:
            if self._has_repeats or is_remote(self._run_dir):
                copy_metrics(self._folder, self.last["step"], self._run_dir)


def copy_metrics(run_dir: Path, step: int, to: Path) -> None:
    """The rows up to `step`."""
    rows = (row for row in read_metrics(run_dir) if row["step"] <= step)
    write_atomically(to / METRICS_FILE, map(_line, rows))


def _rows(path: Path, quiet: bool) -> Iterator[Row]:
    """Of several lines for one step, the last."""
    if not path.exists():
        return
    latest = None
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                if not quiet:
                    _log.warning("the last line of %s was cut short, and is dropped.", path)
                break
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                step = int(row["step"])
            except (ValueError, KeyError, TypeError):
                raise UserError(
                    f"{path}, line {number} is not JSON with a step. Delete it."
                ) from None
            if latest and latest["step"] != step:
                yield latest
            latest = row
    if latest:
        yield latest


def _line(row: Row) -> bytes:
    """JSON has no NaN or infinity, so those are null."""
    return json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None)).encode() + b"\n"
