"""Shows training on stderr: a bar on a terminal, and plain lines anywhere else."""

import datetime
import sys
from typing import Self

import rich.console
import rich.progress

from moe_transformer import cluster


class Progress:
    def __init__(self, start: int, stop: int, tokens_per_step: int) -> None:
        self._start, self._stop, self._tokens_per_step = start, stop, tokens_per_step
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.description}"),
            console=rich.console.Console(stderr=True),
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("compiling", total=stop, completed=start)
        self._is_terminal = sys.stderr.isatty() and cluster.is_leader()

    def update(self, step: int, loss: float, tokens_per_second: float) -> None:
        seconds = round((self._stop - step) * self._tokens_per_step / tokens_per_second)
        text = f"step {step}/{self._stop}  loss {loss:.4f}"
        if step > self._start + 1:  # The first step's time is the compiler's.
            left = datetime.timedelta(seconds=seconds)
            text += f"  {tokens_per_second:,.0f} tokens/s  {left} left"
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
