"""What a command says on stderr."""

import logging
import sys
from typing import Any


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time: a progress bar swaps it to keep lines above itself.
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def show_notices() -> None:
    for name in ("moe_transformer", "moe_transformer_problems"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_Notices()], False
        logger.setLevel(logging.INFO)


def hide_orbax_echoes() -> None:
    """A failed read or write reaches us as an error, which we explain.

    Orbax also prints a traceback for it from each thread and each array: hundreds of lines.
    """

    def unraisable(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(event)

    def is_news(record: logging.LogRecord) -> bool:
        return "orbax" not in record.pathname or record.levelno < logging.ERROR

    sys.unraisablehook = unraisable
    logging.lastResort.addFilter(is_news)  # type: ignore[union-attr]
    logging.root.addHandler(logging.lastResort)  # type: ignore[arg-type]
