"""The one place where bytes become text: UTF-8, with or without a BOM, any line ending, gzip."""

import contextlib
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from moe_transformer.errors import UserError

_PIECE_CHARACTERS = 2**16
_MAX_LINE_CHARACTERS = 2**24


def read_text(source: Path | BinaryIO) -> Iterator[str]:
    """The text in pieces of bounded size, however long its lines are."""
    return _read(source, lambda file: file.read(_PIECE_CHARACTERS))


def read_lines(source: Path | BinaryIO, *, any_newline: bool = False) -> Iterator[str]:
    """Each line, blank ones too, without its newline and as soon as it arrives.

    A carriage return on its own is text, unless the file has no line feed, or `any_newline`.
    """
    pieces = _read(source, lambda file: file.readline(_MAX_LINE_CHARACTERS + 2), newline="\n")
    first = next(pieces, "")
    # An editor may end a file of carriage returns with one line feed.
    is_doubtful = first.rstrip("\r\n").count("\r") > 1
    ahead = [first, next(pieces, "")] if is_doubtful else [first]
    has_line_feeds = first.endswith("\n") and ahead[-1] != ""
    ending = "\r{0,2}\n|\r\\Z" if has_line_feeds and not any_newline else "\r\n?|\n"
    rest, number = "", 0
    for piece in itertools.chain(ahead, pieces):
        *lines, rest = re.split(ending, rest + piece)
        if max(sizes := [*map(len, (*lines, rest))]) > _MAX_LINE_CHARACTERS:
            raise UserError(
                f"{_name(source)}, line {number + sizes.index(max(sizes)) + 1} is over the limit "
                f"of {_MAX_LINE_CHARACTERS:,} characters a line. Split it."
            )
        number += len(lines)
        yield from lines
    if rest:
        yield rest


def _read(
    source: Path | BinaryIO,
    next_piece: Callable[[io.TextIOWrapper], str],
    newline: str | None = None,
) -> Iterator[str]:
    name, line = _name(source), 1
    try:
        with _open(source, newline) as file:
            while piece := next_piece(file):
                _require_utf8(piece, name, line)
                line += piece.count("\n")
                yield piece
    except FileNotFoundError:
        raise UserError(f"{name} does not exist. Check the path.") from None
    except EOFError:
        raise UserError(f"{name} is a truncated gzip file. Copy or download it again.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise UserError(
            f"{name} is not a valid gzip file ({error}). "
            "Copy it again or, if it is plain text, take .gz off its name."
        ) from None
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror or error}.") from None


@contextlib.contextmanager
def _open(source: Path | BinaryIO, newline: str | None) -> Iterator[io.TextIOWrapper]:
    with contextlib.ExitStack() as stack:
        binary: Any = source
        if isinstance(source, Path):
            opener: Any = gzip.open if source.suffix.lower() == ".gz" else open
            binary = stack.enter_context(opener(source, "rb"))
        # A strict decoder reads ahead, so it could not say which line a bad byte is on.
        file = io.TextIOWrapper(
            binary, encoding="utf-8-sig", errors="surrogateescape", newline=newline
        )
        try:
            yield file
        finally:
            if not file.closed:
                file.detach()  # Or else the wrapper would close the caller's stream.


def _require_utf8(piece: str, name: str, line: int) -> None:
    fix = "Save it as UTF-8, not as UTF-16 or a Windows code page; compressed text needs .gz."
    try:
        piece.encode()
    except UnicodeEncodeError as error:
        line += piece.count("\n", 0, error.start)
        byte = ord(piece[error.start]) - 0xDC00
        raise UserError(f"{name}, line {line} is not UTF-8 (byte {byte:#x}). {fix}") from None
    # UTF-16 without a BOM is valid UTF-8 in which every other character is NUL.
    if line == 1 and piece.count("\0") > max(1, len(piece) // 3):
        raise UserError(f"{name} is not UTF-8 text: it is full of NUL bytes. {fix}")


def _name(source: Path | BinaryIO) -> str:
    if isinstance(source, Path):
        return str(source)
    return str(getattr(source, "name", "the input")).replace("<stdin>", "standard input")
