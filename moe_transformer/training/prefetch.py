"""Makes batches and sends them to the devices ahead of their steps, on another thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Gives `make(step)`, started up to `depth` steps earlier. An error waits its turn."""

    def __init__(self, make: Callable[[int], T], stop: int, depth: int) -> None:
        self._make, self._stop, self._depth = make, stop, depth
        self._pool = ThreadPoolExecutor(1, "prefetch")
        self._ahead: dict[int, Future[T]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def take(self, step: int) -> T:
        if not self._depth:
            return self._make(step)
        for later in range(step, min(step + self._depth + 1, self._stop)):
            if later not in self._ahead:
                self._ahead[later] = self._pool.submit(self._make, later)
        return self._ahead.pop(step).result()

    def rest(self) -> None:
        """Waits until the thread is idle, so that the caller may read the data itself."""
        wait(self._ahead.values())
