"""Counts what training has spent: tokens, FLOPs and time."""

import contextlib
import functools
import time
from collections.abc import Iterator

import numpy as np

from moe_transformer.distributed import cluster
from moe_transformer.layers import Stats
from moe_transformer.models import Batch
from moe_transformer.runs.metrics import Row
from moe_transformer.training.step import FLOPS_CHANGE, row_sizes
from moe_transformer.training.trainer import Trainer


class Meter:
    """It goes on from the row `last`. A step that was not timed counts as long as later ones."""

    def __init__(self, trainer: Trainer, last: Row) -> None:
        self._before = {key: last.get(key, 0) for key in ("tokens", "flops", "seconds")}
        # Along `tensor` or `context`, several processes hold the same rows.
        rows = sum(cluster.gather(sum(map(len, trainer.local_rows()))))
        self._copies = rows / trainer.train.batch_size
        self._step = trainer.pure
        self._row_flops = functools.cache(trainer.pure.flops.of_row)
        self._changes: list[float] = []
        self._peak = trainer.peak_flops
        self._spent = np.zeros(2)
        """This process's targets and expected FLOPs since the last row."""
        self._unpaid_steps = self._unrouted_steps = 0
        self._is_warm = False
        self.start()

    def start(self) -> None:
        self._since, self._timed, self._timed_steps = time.perf_counter(), np.zeros(2), 0

    def cool(self) -> None:
        """Call it before a step that is compiled first."""
        self._is_warm = False

    def warm(self) -> None:
        """Call it once the compiler's time has passed."""
        self._is_warm = True
        self.start()

    def count(self, batch: Batch) -> None:
        flops = (
            3 * len(batch["tokens"]) * round(self._row_flops(*row_sizes(self._step.model, batch)))
        )
        spent = np.array([np.count_nonzero(batch["weights"]), flops], float)
        self._unrouted_steps += 1
        self._spent += spent
        self._timed += spent
        self._timed_steps += 1
        self._unpaid_steps += 1

    def unlogged(self) -> np.ndarray:
        """Returns what all processes have spent since the last row. Each must call it."""
        return np.sum(cluster.gather(self._spent.tolist()), 0) / self._copies

    def restore(self, unlogged: np.ndarray, steps: int) -> None:
        """Counts that again, for steps whose batches cannot be made again."""
        if steps:
            self._spent += unlogged * self._copies / cluster.size()
            self._unrouted_steps = self._unpaid_steps = steps

    def count_routing(self, stats: Stats, rows: int) -> None:
        """Records what the routing of a finished step added to its expected FLOPs."""
        change = np.nan_to_num(stats.means[FLOPS_CHANGE], posinf=0, neginf=0)  # A skipped step's.
        self._changes.append(3 * rows * float(change))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started

    def read(self) -> Row:
        """The keys of a row. Every process must call it."""
        elapsed = time.perf_counter() - self._since
        both = np.sum(cluster.gather([self._spent.tolist(), self._timed.tolist()]), 0)
        (tokens, flops), (timed_tokens, timed_flops) = (both / self._copies).tolist()
        self._before["tokens"] += round(tokens)
        change = np.mean(self._changes or [0])  # For the steps from before a resume too.
        self._before["flops"] += round(flops + change * self._unrouted_steps)
        self._changes, self._unrouted_steps = [], 0
        if self._is_warm:
            self._before["seconds"] += elapsed * self._unpaid_steps / self._timed_steps
            self._unpaid_steps = 0
        row = self._before | {"tokens_per_second": timed_tokens / elapsed}
        if self._peak:
            row["mfu"] = (timed_flops + change * self._timed_steps) / elapsed / self._peak
        self._spent[:] = 0
        self.start()
        return row
