"""`moe train --profile`."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import jax

_log = logging.getLogger(__name__)
PROFILE_FOLDER = "profile"
STEPS = 5


class Profiler(contextlib.ExitStack):
    """Traces a few steps after the first, which compiles. With a `stop` of 0 it traces none."""

    def __init__(self, run_dir: Path, done: int, stop: int) -> None:
        super().__init__()
        self._folder = run_dir / PROFILE_FOLDER / f"process_{jax.process_index()}"
        self._first = min(done + 1, stop - 1)
        self._end = min(self._first + STEPS, stop)

    def before(self, done: int, state: Any) -> None:
        """Called between steps, with how many are done."""
        if done == self._first:
            jax.block_until_ready(state)
            self.callback(_log.info, "the trace is in %s", self._folder)
            self.enter_context(jax.profiler.trace(str(self._folder)))
        elif done == self._end:
            jax.block_until_ready(state)
            self.close()
