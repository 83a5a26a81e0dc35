"""Reads the cells of CSV and TSV files."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.data.readers.formats import AtLine
from moe_transformer.data.readers.text import (
    MAX_LINE_CHARACTERS,
    read_lines,
    read_text,
    split_lines,
)

_KEPT_SPACE = "\udc20"  # No text that is read has a surrogate.
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


@register.reader("csv")
def comma_separated(file: Path, wanted: Collection[str]) -> Iterator[AtLine]:
    """A table whose separator is , ; tab or |, whichever its first line has most."""

    def lines() -> Iterator[str]:
        return (line + "\n" for line in split_lines(read_text(file), "\n", str(file)))

    # csv.Sniffer would choose the comma in `Hello, world;1;2`, and fails on a single column.
    first = re.sub(r'"[^"]*"', "", next(filter(str.strip, lines()), ""))
    separator = max(",;\t|", key=first.count)
    is_padded = first.count(f"{separator} ") == first.count(separator) > 0
    # Otherwise a space is padding only before a quotation mark, so the others must not be skipped.
    leading_space = re.compile(rf'(?:^|(?<={re.escape(separator)})) (?! *")')
    text = lines() if is_padded else (leading_space.sub(_KEPT_SPACE, line) for line in lines())
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    records = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    has_excel_hint = first.strip() == f"sep={separator}".strip()
    number = 1 + has_excel_hint
    try:
        for cells in itertools.islice(records, has_excel_hint, None):
            yield AtLine(number, [cell.replace(_KEPT_SPACE, " ") for cell in cells])
            number = records.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file}, line {number} is not valid CSV ({error}). Close every quoted cell, and "
            'write a quotation mark inside one as "".'
        ) from None


@register.reader
def tsv(file: Path, wanted: Collection[str]) -> Iterator[AtLine]:
    """A table with tabs between its cells, and a row on each line.

    Corpora do not quote, so quotation marks are text unless doubled, or around every cell.
    """
    cells = itertools.chain.from_iterable(line.split("\t") for line in read_lines(file))
    are_all_quoted = all(_QUOTED.fullmatch(cell) for cell in cells if cell and not cell.isdecimal())

    def unquoted(cell: str) -> str:
        is_quoted = _QUOTED.fullmatch(cell) and (are_all_quoted or '""' in cell[1:-1])
        return cell[1:-1].replace('""', '"') if is_quoted else cell

    for number, line in enumerate(read_lines(file), 1):
        yield AtLine(number, [unquoted(cell) for cell in line.split("\t")])
