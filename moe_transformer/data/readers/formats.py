"""What a reader is, and which one a file's suffix chooses."""

from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from moe_transformer.core.registry import is_built_in, register
from moe_transformer.data.readers.text import read_text, uncompressed_name


class AtLine(NamedTuple):
    """A row with the line on which it starts, which a message gives in place of its number."""

    line: int
    row: dict[str, Any] | list[str]


Reader = Callable[[Path, Collection[str]], Iterable[Any]]
"""It takes a file and the names of the fields that are needed, and yields the file's rows.

A row is a dict of fields, a list of a table's cells, or a str, which is the field `text`.
"""


@register.reader("txt")
@register.reader("tokens")
@register.reader("raw")
def plain_text(file: Path, wanted: Collection[str]) -> Iterator[str]:
    """Plain text, as a file of any unknown suffix is. It has no rows, and is one document."""
    return read_text(file)


def suffix(file: Path) -> str:
    """Returns the suffix before any .gz or .zst, in lower case and without its dot."""
    return PurePath(uncompressed_name(file.name)).suffix[1:].lower()


def reader_of(file: Path) -> Reader:
    if (name := suffix(file)) in register.reader:
        return register.reader[name]
    return plain_text


def has_rows(file: Path) -> bool:
    """Whether a reader of rows is registered for the file's suffix."""
    return reader_of(file) is not plain_text


def plug_in_readers(files: Iterable[Path]) -> set[str]:
    """Returns the names of the plug-ins that read any of these files."""
    return {suffix(file) for file in files if not is_built_in(reader_of(file))}
