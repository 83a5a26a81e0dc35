"""Puts off Ctrl-C and SIGTERM until the run is saved, or at least cleans up after them."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from moe_transformer.distributed import cluster


class Stop:
    """True once a signal has come. In a cluster, once `agree` has found one on any process."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self.agreed: list[int] = []

    def agree(self) -> bool:
        self.agreed = [number for numbers in cluster.gather(self.received) for number in numbers]
        return bool(self)

    def __bool__(self) -> bool:
        return bool(self.received if cluster.size() == 1 else self.agreed)


@contextlib.contextmanager
def deferred_stop() -> Iterator[Stop]:
    """Notes signals in a `Stop`, and ends the program as the signal would on leaving.

    A second Ctrl-C acts at once.
    """
    stop = Stop()

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in stop.received:
            raise KeyboardInterrupt
        stop.received.append(number)

    # Only the main thread may handle signals.
    is_main = threading.current_thread() is threading.main_thread()
    previous = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    received = stop.received + stop.agreed
    if signal.SIGTERM in received:
        raise SystemExit(128 + signal.SIGTERM)
    if received:
        raise KeyboardInterrupt


@contextlib.contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Turns the signal into an exception, so that the clean-up runs."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
