"""metrics.jsonl: one JSON object for each logged step."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_transformer.data.cache import in_bucket, write_atomically
from moe_transformer.errors import UserError
from moe_transformer.runs.paths import run_path

METRICS_FILE = "metrics.jsonl"
UPLOAD_SECONDS = 60
Row = dict[str, Any]


def read_metrics(run_dir: str | Path) -> Iterator[Row]:
    """The logged rows, in step order. A last line that is still being written is left out."""
    path = run_path(run_dir) / METRICS_FILE
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n"):
                try:
                    yield json.loads(line)
                except ValueError:
                    raise UserError(f"{path}, line {number} is not JSON. Delete it.") from None


class MetricsLog:
    """Writes the rows after `step`, and forgets any that a killed run logged past it."""

    def __init__(self, run_dir: Path, step: int) -> None:
        self._run_dir = run_dir
        self.last: Row = {"step": -1}
        write_atomically(run_dir / METRICS_FILE, self._lines_up_to(step))

    def write(self, row: Row) -> None:
        """Adds a row. One for the last step joins that step's row, so no step has two."""
        if row["step"] != self.last["step"]:
            self.last = row
            with (self._run_dir / METRICS_FILE).open("ab") as file:
                file.write(_line(row))
        else:
            write_atomically(self._run_dir / METRICS_FILE, self._lines_up_to(row["step"], row))

    def sync(self) -> None:
        """Rows must reach the disk before the checkpoint that follows them does."""
        with (self._run_dir / METRICS_FILE).open("ab") as file:
            os.fsync(file.fileno())

    def _lines_up_to(self, step: int, more: Row | None = None) -> Iterator[bytes]:
        for row in read_metrics(self._run_dir):
            if row["step"] <= step:
                self.last = row | more if more and row["step"] == step else row
                yield _line(self.last)


class BucketMetricsLog:
    """A bucket cannot append, so the rows stay in memory, and all are uploaded now and then."""

    def __init__(self, run_dir: Path, step: int) -> None:
        self._path = run_dir / METRICS_FILE
        self.last: Row = {"step": -1}
        self._lines: dict[int, bytes] = {}
        for row in read_metrics(run_dir):
            if row["step"] <= step:
                self.last, self._lines[row["step"]] = row, _line(row)
        self.sync()

    def write(self, row: Row) -> None:
        self.last = self.last | row if row["step"] == self.last["step"] else row
        self._lines[row["step"]] = _line(self.last)
        if time.monotonic() - self._uploaded > UPLOAD_SECONDS:
            self.sync()

    def sync(self) -> None:
        write_atomically(self._path, self._lines.values())
        self._uploaded = time.monotonic()


def open_metrics(run_dir: Path, step: int) -> MetricsLog | BucketMetricsLog:
    return (BucketMetricsLog if in_bucket(run_dir) else MetricsLog)(run_dir, step)


def copy_metrics(run_dir: Path, step: int, to: Path) -> None:
    """The rows up to `step`."""
    rows = (row for row in read_metrics(run_dir) if row["step"] <= step)
    write_atomically(to / METRICS_FILE, map(_line, rows))


def _line(row: Row) -> bytes:
    """JSON has no NaN or infinity, so those are null."""
    return json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None)).encode() + b"\n"
