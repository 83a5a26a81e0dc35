"""Shows training on stderr: a bar on a terminal, and plain lines anywhere else."""

import datetime
import sys
import time
from typing import Self

import rich.console
import rich.progress

from moe_transformer.distributed import cluster
from moe_transformer.runs.metrics import Row


class Progress:
    def __init__(self, start: int, stop: int) -> None:
        self._stop = stop
        self._last: tuple[int, float] | None = None
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.description}"),
            console=rich.console.Console(stderr=True),
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("compiling", total=stop, completed=start)
        self._is_terminal = sys.stderr.isatty() and cluster.is_leader()

    def update(self, row: Row) -> None:
        step = row["step"]
        text = f"step {step}/{self._stop}  loss {row['train/loss']:.4f}"
        for name in ("reward", "margin"):
            text += f"  {name} {row[f'train/{name}']:.4f}" if f"train/{name}" in row else ""
        last, self._last = self._last, (step, now := time.monotonic())
        if last:  # The first interval's time is the compiler's.
            seconds = (self._stop - step) * (now - last[1]) / (step - last[0])
            left = datetime.timedelta(seconds=round(seconds))
            text += f"  {row['tokens_per_second']:,.0f} tokens/s"
            text += (f"  MFU {row['mfu']:.1%}" if "mfu" in row else "") + f"  {left} left"
        self._bar.update(self._task, completed=step, description=text)
        if not self._is_terminal:
            print(text, file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        if self._is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._is_terminal:
            self._bar.stop()
