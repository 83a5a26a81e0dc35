"""A task's values as a command line has them: a line of text, a class's name, an image's path."""

import contextlib
import itertools
import json
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moe_transformer.core.errors import UserError

if TYPE_CHECKING:
    from moe_transformer.core.tasks import Modality

_log = logging.getLogger(__name__)
STANDARD_INPUT = Path("-")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def lines(file: Path) -> Iterator[str]:
    """Reads the first line at once, so that a bad file shows before the model is loaded."""
    from moe_transformer.data import read_lines

    is_piped = file == STANDARD_INPUT
    found = read_lines(sys.stdin.buffer if is_piped else file)
    if (first := next(found, None)) is None:
        raise UserError(f"{'standard input' if is_piped else file} is empty: it has no line.")
    return itertools.chain([first], found)


def value(line: str, modality: "Modality | None") -> Any:
    from moe_transformer.data import Image, Label, read_image

    if isinstance(modality, Image) and line.strip():
        try:
            return read_image(Path(line.strip()), modality.shape)
        except UserError as error:  # It is raised in its turn, with the line's number.
            return error
    return line.strip() if isinstance(modality, Label) else line


class Failures(list[UserError]):
    """The lines that could not be answered. The others still are, each in its place."""

    def note(self, error: UserError) -> None:
        _log.warning("%s", error)
        self.append(error)

    def require_none(self) -> None:
        if self:
            raise UserError(f"{len(self):,} line(s) got no answer. The first: {self[0]}")


def pairs(file: Path) -> Iterator[tuple[str, str]]:
    """The prompt and the target of each row of JSON Lines."""
    for number, line in enumerate(lines(file), 1):
        try:
            row = json.loads(line) if line.strip() else None
            pair = row and (row.get("prompt", ""), row["target"])
        except (ValueError, KeyError, AttributeError):
            pair = ()
        if pair is not None and not (pair and all(isinstance(text, str) for text in pair)):
            raise UserError(
                f'{file}, line {number} is not like {{"prompt": "...", "target": "..."}}. '
                "For plain lines, give --target or --targets."
            )
        if pair:
            yield pair


def save(image: Any, folder: Path, numbers: Iterator[int]) -> str:
    """Writes a PNG under the next of `numbers` that no file has, and returns its path."""
    from moe_transformer.data import write_png

    path = next(itertools.filterfalse(Path.exists, (folder / f"{n:05}.png" for n in numbers)))
    write_png(path, image)
    return str(path)


def show(line: str, end: str = "\n") -> None:
    if sys.stdout.isatty():  # A sample must not steer the terminal.
        line = _CONTROLS.sub(lambda match: repr(match[0])[1:-1], line)
    print(line, end=end, flush=True)


def typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing and history)

    print("Type a prompt. Ctrl-D ends.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "")
