"""Where bytes become text: UTF-8, with or without a BOM, any line ending, gzip, zstd."""

import contextlib
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from moe_transformer.core.errors import UserError
from moe_transformer.storage.paths import describe

_PIECE_CHARACTERS = 2**16
_MAX_LINE_CHARACTERS = 2**24
_TABLE = "Text is read from it under --problem text_file, if its name ends in"
_UNPACK = "Unpack it, or compress it with gzip or zstd."
_TOKENS = "Tokens are read by --problem tokens."
_SIGNATURES = {
    rb"PAR1": f"a Parquet file. {_TABLE} .parquet.",
    rb"ARROW1|\xff\xff\xff\xff": f"an Arrow file. {_TABLE} .arrow.",
    rb"\x1f\x8b": "compressed with gzip. Its name needs to end in .gz, once for each time.",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Its name needs to end in .zst.",
    rb"\xfd7zXZ": f"compressed with xz. {_UNPACK}",
    rb"BZh[1-9]1AY": f"compressed with bzip2. {_UNPACK}",
    rb"\x04\x22\x4d\x18": f"compressed with LZ4. {_UNPACK}",
    rb"PK\x03\x04": "a zip archive, or an Office document. Unpack it, or save it as text.",
    rb"(?s:.{257})ustar": "a tar archive. Unpack it.",
    rb"MMIDIDX": f"the index of Megatron's tokens. {_TOKENS}",
    rb"\x93NUMPY": "a NumPy array, not text.",
    rb"\x89HDF": "an HDF5 file, not text.",
    rb"SQLite format": "an SQLite database. Export its text as JSON Lines.",
    rb"\x80[\x02-\x05]": "a Python pickle, not text.",
    rb"%PDF-": "a PDF. Extract its text first.",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "an image, not text.",
}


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
    name, line, head = _name(source), 1, ""
    packing = "zstd" if _suffix(source) in (".zst", ".zstd") else "gzip"
    try:
        with _open(source, newline) as file:
            while piece := next_piece(file):
                head += piece[: max(512 - len(head), 0)]
                _require_utf8(piece, name, line, head)
                line += piece.count("\n")
                yield piece
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"{name} does not exist. Check the path.") from None
    except Exception as error:  # Each decompressor and each server's client has its own kinds.
        if isinstance(error, EOFError) or "Truncated compressed" in str(error):
            message = f"is a truncated {packing} file. Copy or download it again."
        elif isinstance(error, gzip.BadGzipFile | zlib.error) or "ZSTD" in str(error):
            message = (
                f"is not a valid {packing} file ({error}). Copy it again or, if it is plain text, "
                f"take {_suffix(source)} off its name."
            )
        else:
            message = f"cannot be read: {describe(error)}."
        raise UserError(f"{name} {message}") from None


@contextlib.contextmanager
def _open(source: Any, newline: str | None) -> Iterator[io.TextIOWrapper]:
    with contextlib.ExitStack() as stack:
        binary = stack.enter_context(source.open("rb")) if _is_path(source) else source
        if _suffix(source) == ".gz":
            binary = stack.enter_context(gzip.open(binary))
        elif _suffix(source) in (".zst", ".zstd"):
            import pyarrow  # The zstandard package takes a truncated file for a short one.

            binary = stack.enter_context(pyarrow.CompressedInputStream(binary, "zstd"))
        # A strict decoder reads ahead, so it could not say which line a bad byte is on.
        file = io.TextIOWrapper(
            binary, encoding="utf-8-sig", errors="surrogateescape", newline=newline
        )
        try:
            yield file
        finally:
            if not file.closed:
                file.detach()  # Or else the wrapper would close the caller's stream.


def _require_utf8(piece: str, name: str, line: int, head: str) -> None:
    def refuse(fault: str) -> UserError:
        start = head.encode(errors="surrogateescape")
        for signature, kind in _SIGNATURES.items():
            if re.match(signature, start):
                return UserError(f"{name} is {kind}")
        hint = f" If it holds ids: {_TOKENS.lower()}" * name.endswith((".bin", ".ds", ".tokens"))
        return UserError(f"{fault}. Save it as UTF-8, not as UTF-16 or a Windows code page.{hint}")

    try:
        piece.encode()
    except UnicodeEncodeError as error:
        line += piece.count("\n", 0, error.start)
        byte = ord(piece[error.start]) - 0xDC00
        raise refuse(f"{name}, line {line} is not UTF-8 (byte {byte:#x})") from None
    # UTF-16 without a BOM is valid UTF-8 in which every other character is NUL.
    if line == 1 and piece.count("\0") > max(1, len(piece) // 3):
        raise refuse(f"{name} is not UTF-8 text: it is full of NUL bytes")


def _is_path(source: Any) -> bool:
    return hasattr(source, "iterdir")


def _suffix(source: Any) -> str:
    return source.suffix.lower() if _is_path(source) else ""


def _name(source: Any) -> str:
    if _is_path(source):
        return str(source)
    return str(getattr(source, "name", "the input")).replace("<stdin>", "standard input")
