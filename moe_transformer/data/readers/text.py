"""Where bytes become text: UTF-8, with or without a BOM, any line ending, gzip, zstd."""

import contextlib
import gzip
import io
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

from moe_transformer.core.errors import UserError
from moe_transformer.storage.paths import describe

MAX_LINE_CHARACTERS = 2**24
_PIECE_CHARACTERS = 2**16


def _open_zstd(stream: BinaryIO) -> BinaryIO:
    import pyarrow  # The zstandard package takes a truncated file for a short one.

    return pyarrow.CompressedInputStream(stream, "zstd")


_DECOMPRESSORS: dict[str, Callable[[BinaryIO], BinaryIO]] = {
    ".gz": cast(Callable[[BinaryIO], BinaryIO], gzip.open),
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def uncompressed_name(name: str) -> str:
    """Returns a file's name without .gz or .zst."""
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in _DECOMPRESSORS else name


@contextlib.contextmanager
def open_binary(file: Path) -> Iterator[BinaryIO]:
    """Opens a local or remote file, and decompresses it if its name ends in .gz or .zst."""
    decompress = _DECOMPRESSORS.get(file.suffix.lower())
    try:
        with file.open("rb") as stored, decompress(stored) if decompress else stored as stream:
            yield stream
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"{file} does not exist. Check the path.") from None
    except Exception as error:  # Each decompressor and each server's client has its own kinds.
        advice = (
            " If it is truncated or damaged, copy it again. If it is not compressed, take "
            f"{file.suffix} off its name."
        )
        raise UserError(
            f"{file} cannot be read: {describe(error)}.{advice if decompress else ''}"
        ) from error


def read_text(source: Path | BinaryIO) -> Iterator[str]:
    """Yields the text in pieces of bounded size, however long its lines are."""
    return _decoded(source, lambda file: file.read(_PIECE_CHARACTERS), newline=None)


def read_lines(source: Path | BinaryIO) -> Iterator[str]:
    """Yields each line, blank ones too, without its newline and as soon as it arrives.

    A carriage return on its own is text, unless the file has no line feed.
    """
    pieces = _decoded(source, lambda file: file.readline(MAX_LINE_CHARACTERS + 2), newline="\n")
    start = [next(pieces, "")]
    # An editor may end a file of carriage returns with one line feed, so look for a second line.
    if start[0].rstrip("\r\n").count("\r") > 1:
        start.append(next(pieces, ""))
    has_line_feeds = start[0].endswith("\n") and start[-1] != ""
    ending = "\r{0,2}\n|\r\\Z" if has_line_feeds else "\r\n?|\n"
    yield from split_lines(itertools.chain(start, pieces), ending, _name(source))


def split_lines(pieces: Iterator[str], ending: str, name: str) -> Iterator[str]:
    """Splits a text at the pattern `ending`, and refuses a line that would fill the memory."""
    unfinished, count = "", 0
    for piece in pieces:
        lines = re.split(ending, unfinished + piece)
        for number, line in enumerate(lines, count + 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{name}, line {number} is over the limit of {MAX_LINE_CHARACTERS:,} "
                    "characters a line. Split it."
                )
        unfinished = lines.pop()
        count += len(lines)
        yield from lines
    if unfinished:
        yield unfinished


def _decoded(
    source: Path | BinaryIO, next_piece: Callable[[io.TextIOWrapper], str], newline: str | None
) -> Iterator[str]:
    name, line = _name(source), 1
    opened = open_binary(cast(Path, source)) if _is_path(source) else contextlib.nullcontext(source)
    with opened as stream:
        # A strict decoder reads ahead, so it could not say which line a bad byte is on.
        file = io.TextIOWrapper(cast(BinaryIO, stream), "utf-8-sig", "surrogateescape", newline)
        try:
            while piece := next_piece(file):
                _require_utf8(piece, name, line)
                line += piece.count("\n")
                yield piece
        finally:
            if not file.closed:
                file.detach()  # Or else the wrapper would close the caller's stream.


def _require_utf8(piece: str, name: str, first_line: int) -> None:
    advice = (
        "Save it as UTF-8, not as UTF-16 or a Windows code page. If it is not plain text, its name "
        "needs its format's suffix, such as .gz, .zst or .parquet. Ids need --problem tokens."
    )
    try:
        piece.encode()
    except UnicodeEncodeError as error:
        line = first_line + piece.count("\n", 0, error.start)
        byte = ord(piece[error.start]) - 0xDC00
        raise UserError(f"{name}, line {line} is not UTF-8 (byte {byte:#x}). {advice}") from None
    # UTF-16 without a BOM is valid UTF-8 in which every other character is NUL.
    if first_line == 1 and piece.count("\0") > max(1, len(piece) // 3):
        raise UserError(f"{name} is not UTF-8 text: it is full of NUL bytes. {advice}")


def _is_path(source: Path | BinaryIO) -> bool:
    return hasattr(source, "iterdir")  # A URL acts as a `Path`, and is not one.


def _name(source: Path | BinaryIO) -> str:
    if _is_path(source):
        return str(source)
    return str(getattr(source, "name", "the input")).replace("<stdin>", "standard input")
