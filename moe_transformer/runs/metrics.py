"""metrics.jsonl: one JSON object for each logged step."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_transformer.data.cache import write_atomically
from moe_transformer.errors import UserError

METRICS_FILE = "metrics.jsonl"
Row = dict[str, Any]


def read_metrics(run_dir: str | Path) -> Iterator[Row]:
    """The logged rows, in step order. A last line that is still being written is left out."""
    path = Path(run_dir) / METRICS_FILE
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
        self.last: Row = {"step": 0}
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


def _line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"
