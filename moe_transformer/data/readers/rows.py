"""Gives any reader's rows as named fields, and names the place of each mistake."""

import json
import reprlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from moe_transformer.core.errors import UserError
from moe_transformer.data.readers.delimited import tsv
from moe_transformer.data.readers.formats import AtLine, has_rows, plain_text, reader_of, suffix


class Row(NamedTuple):
    """One row of a file. A `setting` is the one by which a user would name another field."""

    where: str
    """The file and the line, for messages."""
    fields: dict[str, Any]

    def matching(self, key: str) -> list[str]:
        """Returns the field of this name, or else those that differ from it only by case."""
        if key in self.fields:
            return [key]
        return [name for name in self.fields if name.casefold() == key.casefold()]

    def value(self, key: str, setting: str) -> Any:
        """Returns a field, whose name may be in another case."""
        if len(names := self.matching(key)) == 1:
            return self.fields[names[0]]
        listed = ", ".join(name[:40] for name in list(self.fields)[:10]) or "none"
        raise UserError(
            f'{self.where} has no field "{key}". Its fields are: {listed}. Name one by --set '
            f"{setting}=NAME. A table's first line is its header: remove any title above that, or "
            "if it has no header, give the columns' numbers from 1."
        )

    def text(self, key: str, setting: str) -> str:
        """Returns a field that must be a string which UTF-8 can hold."""
        text = self.value(key, setting)
        if not isinstance(text, str):
            shown = json.dumps(text, default=repr)[:40]
            raise UserError(f'{self.where}: "{key}" is {shown}, not a string.')
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"{self.where} has a lone surrogate, \\u{ord(text[error.start]):x}, which is half "
                "of a character. Remove it or complete the pair."
            ) from None
        return text


def read_rows(
    file: Path, wanted: Collection[str] = (), *, has_header: bool = True
) -> Iterator[Row]:
    """Yields the rows that the reader for the file's suffix gives. Plain text is read as TSV.

    Fields that are not `wanted` may be left out. With no header, columns are named 1, 2 and so on.
    """
    header = _Header(has_header)
    for place, row in _placed_rows(file, wanted):
        where = f"{file}, {place}"
        if isinstance(row, dict):
            yield Row(where, row)
        elif isinstance(row, str):
            yield Row(where, {"text": row})
        elif not isinstance(row, list | tuple):
            raise UserError(
                f"{where}: the reader {suffix(file)} gave {reprlib.repr(row)}. It must yield a "
                "dict of fields, a list of cells or a str."
            )
        elif fields := header.name_cells(row, file, place):
            yield Row(where, fields)


def read_documents(file: Path, text_key: str) -> Iterator[Iterable[str]]:
    """Yields each document in pieces: all of a plain text, or the field `text_key` of each row."""
    if not has_rows(file):
        yield _not_blank(plain_text(file, ()), file)
        return
    rows = read_rows(file, [text_key], has_header=not text_key.isdecimal())
    texts = (row.text(text_key, "data.text_key") for row in rows)
    for text in _not_blank(filter(None, texts), file):
        yield [text]


def _not_blank(texts: Iterator[str], file: Path) -> Iterator[str]:
    has_text = False
    for text in texts:
        has_text = has_text or not text.isspace()
        yield text
    if not has_text:
        raise UserError(f"{file} is empty: it has no text. Fill it, or leave it out.")


def _placed_rows(file: Path, wanted: Collection[str]) -> Iterator[tuple[str, Any]]:
    reader = reader_of(file) if has_rows(file) else tsv
    count = 0
    try:
        for count, row in enumerate(reader(file, wanted), 1):
            if isinstance(row, AtLine):
                yield f"line {row.line}", row.row
            else:
                yield f"row {count:,}", row
    except UserError:
        raise
    except Exception as error:  # Each library, server's client and plug-in has its own kinds.
        place = f" after row {count:,}" if count else ""
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"{file} cannot be read by the reader {suffix(file)}{place} ({type(error).__name__}: "
            f"{cause}). If it is damaged, or only a Git LFS pointer, download it again."
        ) from error


class _Header:
    """Names a table's cells by its first row that is not blank, or else by their numbers."""

    def __init__(self, is_present: bool) -> None:
        self._is_present = is_present
        self._names: list[str] = []
        self._place = ""

    def name_cells(self, row: Sequence[Any], file: Path, place: str) -> dict[str, str]:
        """Returns no fields for a blank row or the header, which recurs where files were joined."""
        cells = ["" if cell is None else str(cell) for cell in row]
        trimmed = [cell.strip() for cell in cells]
        if not any(trimmed):
            return {}
        if not self._names:
            self._names, self._place = self._column_names(trimmed, f"{file}, {place}"), place
        names = self._names
        if self._is_present and trimmed[: len(names)] == names:
            return {}
        if any(names[len(cells) :]) or any(trimmed[len(names) :]):
            raise UserError(
                f"{file}, {place} has {len(cells)} column(s), and {self._place} has {len(names)}. "
                "Put nothing above the table, and no separator in a cell unless it is quoted in a "
                "CSV."
            )
        return {name: cell for name, cell in zip(names, cells, strict=False) if name}

    def _column_names(self, cells: list[str], where: str) -> list[str]:
        width = max(number for number, cell in enumerate(cells, 1) if cell)
        if not self._is_present:
            return [str(number) for number in range(1, width + 1)]
        for name in filter(None, cells):
            if cells.count(name) > 1:
                raise UserError(f'{where} is read as a header, and has "{name[:40]}" twice.')
        return cells[:width]
