"""Says how a long job is going, now and then. A short one says nothing."""

import datetime
import logging
import time

_log = logging.getLogger(__name__)
SECONDS = 10.0


class Ticker:
    def __init__(self, job: str) -> None:
        self._job = job
        self._started = self._said = time.monotonic()

    def tick(self, done: int, unit: str, share: float = 0) -> None:
        """`share` of the work is done, if that is known."""
        if (now := time.monotonic()) - self._said < SECONDS:
            return
        self._said, seconds = now, now - self._started
        left = datetime.timedelta(seconds=round(share and seconds * (1 - share) / share))
        rest = f", {share:.0%}, {left} left" if share else ""
        _log.info(f"{self._job}: {done:,} {unit}, {done / seconds:,.0f} a second{rest}")
