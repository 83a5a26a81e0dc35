"""Speaks up about a file with no examples, or with examples that have a blank text."""

import logging
from collections.abc import Iterator
from pathlib import Path

from moe_transformer import UserError

_log = logging.getLogger(__name__)


class Blanks:
    """It reports a file once, however often that is read."""

    def __init__(self) -> None:
        self._reported: set[Path] = set()

    def counted(self, pairs: Iterator[tuple[str, str]], file: Path) -> Iterator[tuple[str, str]]:
        total = blank = 0
        for pair in pairs:
            total += 1
            blank += not all(map(str.strip, pair))
            yield pair
        if not total:
            raise UserError(f"{file} has no examples. Fill it, or leave it out.")
        if blank == total:
            raise UserError(f"every example in {file} has a blank text. Is it the right field?")
        if blank and file not in self._reported:
            self._reported.add(file)
            message = f"{blank:,} of the {total:,} examples in {file} have a blank text."
            _log.warning("%s They are kept.", message)
