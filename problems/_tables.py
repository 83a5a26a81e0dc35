"""Reads the rows of a CSV, TSV, JSON Lines, Parquet or Arrow file."""

import csv
import functools
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moe_transformer import UserError
from moe_transformer.data import read_lines

from . import _columnar
from ._json_lines import is_json_lines, read_objects
from ._split_files import relative, suffix
from ._split_names import SPLIT_OF_WORD, words

_MAX_CELL_CHARACTERS = 2**24
_DESCRIPTIONS = "dataset_info.json", "state.json"  # `save_to_disk` puts them in a split's folder.
_HIDDEN_SPACE = "\udc20"  # No text that is read has a surrogate.
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


class Row(NamedTuple):
    where: str
    fields: dict[str, Any]

    def matching(self, key: str) -> list[str]:
        """The field of this name, or else those that differ from it only by case."""
        if key in self.fields:
            return [key]
        return [name for name in self.fields if name.casefold() == key.casefold()]

    def value(self, key: str, setting: str) -> Any:
        if len(names := self.matching(key)) != 1:
            raise self.lacks(key, setting)
        return self.fields[names[0]]

    def text(self, key: str, setting: str) -> str:
        text = self.value(key, setting)
        if not isinstance(text, str):
            raise UserError(
                f'{self.where}: "{key}" is {json.dumps(text, default=repr)[:40]}, not a string.'
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"{self.where} has a lone surrogate, \\u{ord(text[error.start]):x}, which is half "
                "of a character. Remove it or complete the pair."
            ) from None
        return text

    def lacks(self, key: str, setting: str) -> UserError:
        names = ", ".join(name[:40] for name in list(self.fields)[:10]) or "none"
        return UserError(
            f'{self.where} has no field "{key}". Its fields are: {names}. Name one by --set '
            f"{setting}=NAME. A table's first line is its header: remove any title above that, or "
            "if it has no header, give the columns' numbers from 1."
        )


def is_table(file: Path, folder: Path, legacy: bool) -> bool:
    """A .json file must name a split: most that lie beside data only describe it."""
    if suffix(file) == ".json":
        names_split = not SPLIT_OF_WORD.keys().isdisjoint(words(relative(file, folder)))
        return names_split and file.name not in _DESCRIPTIONS
    return suffix(file) in (".csv", ".tsv", ".jsonl", ".ndjson") or (
        is_columnar(file) and not legacy
    )


def is_columnar(file: Path) -> bool:
    return file.suffix.lower() in _columnar.SUFFIXES


def names_its_fields(file: Path) -> bool:
    """Whether it needs no header."""
    return is_json_lines(file) or is_columnar(file)


def read_rows(
    file: Path, legacy: bool, has_header: bool = True, wanted: Collection[str] = ()
) -> Iterator[Row]:
    """The rows that are not blank. With no header, the columns are named 1, 2 and so on.

    Fields that are not `wanted` may be left out.
    """
    if is_columnar(file):
        yield from itertools.starmap(Row, _columnar.read_records(file, wanted))
        return
    if is_json_lines(file):
        yield from itertools.starmap(Row, read_objects(file, legacy))
        return
    names: list[str] = []
    for number, cells in (_csv_cells if suffix(file) == ".csv" else _tsv_cells)(file, legacy):
        where, trimmed = f"{file}, line {number}", [cell.strip() for cell in cells]
        if not any(trimmed):
            continue
        if not names:
            width = max(place for place, cell in enumerate(trimmed, 1) if cell)
            numbers = [str(place + 1) for place in range(width)]
            names, first = _header(trimmed[:width], where) if has_header else numbers, number
        if has_header and trimmed[: len(names)] == names:  # It recurs where files were joined.
            continue
        if any(names[len(cells) :]) or any(trimmed[len(names) :]):
            raise UserError(
                f"{where} has {len(cells)} column(s), and line {first} has {len(names)}. Put "
                "nothing above the table, and no separator in a cell unless it is quoted in a CSV."
            )
        yield Row(where, {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _header(names: list[str], where: str) -> list[str]:
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UserError(f'{where} is read as a header, and has "{name[:40]}" twice.')
    return names


def _tsv_cells(file: Path, legacy: bool) -> Iterator[tuple[int, list[str]]]:
    """Corpora do not quote, so quotation marks are text unless doubled, or around every cell."""
    lines = functools.partial(read_lines, file, any_newline=legacy)
    texts = (c for line in lines() for c in line.split("\t") if c and not c.isdecimal())
    all_quoted = all(map(_QUOTED.fullmatch, texts))

    def unquoted(cell: str) -> str:
        is_quoted = _QUOTED.fullmatch(cell) and (all_quoted or '""' in cell[1:-1])
        return cell[1:-1].replace('""', '"') if is_quoted else cell

    for number, line in enumerate(lines(), 1):
        yield number, [unquoted(cell) for cell in line.split("\t")]


def _csv_cells(file: Path, legacy: bool) -> Iterator[tuple[int, list[str]]]:
    """Each record and its first line. The separator is the one that the first line has most."""
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    first = next(filter(str.strip, read_lines(file, any_newline=True)), "")
    first = re.sub(r'"[^"]*"', "", first)
    lines = (line + "\n" for line in read_lines(file, any_newline=True))
    separator = max(",;\t|", key=first.count)
    # Spaces are padding only in a table whose first line has one after each separator.
    is_padded = legacy or first.count(f"{separator} ") == first.count(separator) > 0
    if not is_padded:  # Or before a quotation mark. The others are hidden from the reader.
        leading = re.compile(rf'(?:^|(?<={re.escape(separator)})) (?! *")')
        lines = (leading.sub(_HIDDEN_SPACE, line) for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            if number > 1 or first.strip() != f"sep={separator}".strip():  # Excel's hint.
                yield number, [cell.replace(_HIDDEN_SPACE, " ") for cell in cells]
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file}, line {number} is not valid CSV ({error}). Close every quoted cell, and "
            'write a quotation mark inside one as "".'
        ) from None
