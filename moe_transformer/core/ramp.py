"""Which rows of a run each step has, when its batch may grow."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any


class Ramp:
    """Rows are numbered through the run with no gap, whatever `train.batch_ramp` does."""

    def __init__(self, train: Any) -> None:
        self.sizes: dict[int, int] = {0: train.batch_size} | dict(train.batch_ramp)
        """The batch after each number of steps at which it changes, in order."""

    def phases(self, done: int) -> Iterator[tuple[range, int]]:
        """Yields each run of equal batches among the first `done` steps, with its size."""
        starts = [start for start in self.sizes if start < done]
        for start, stop in itertools.pairwise([*starts, done]):
            yield range(start, stop), self.sizes[start]

    def before(self, done: int) -> int:
        """Returns how many rows the first `done` steps have."""
        return sum(len(steps) * size for steps, size in self.phases(done))

    def rows(self, done: int) -> range:
        """Returns those of the step after `done` others."""
        return range(self.before(done), self.before(done + 1))

    def step_of(self, row: int) -> int:
        """Returns how many steps come before the one that has this row."""
        return bisect.bisect_right(range(row + 1), row, key=self.before) - 1
