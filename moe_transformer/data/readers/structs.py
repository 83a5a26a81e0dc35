"""Undoes what Arrow's structs do to JSON objects, as far as that can be done.

A struct gives every row the fields of all rows, with nulls, and one type for each field. That
shows in Parquet and Arrow files, and in the JSON Lines that `datasets` writes from them.
"""

import datetime
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe_transformer.core.errors import UserError
from moe_transformer.data.readers.columnar import JsonObject, arrow, parquet
from moe_transformer.data.readers.formats import reader_of
from moe_transformer.data.readers.rows import read_rows


def struct_restorer(file: Path) -> Callable[[Any, str], Any]:
    """Returns a function from a nested value of this file, and its place, to what was written."""
    # Finding this out may take a pass over the file, so it waits for the first value.
    has_structs = functools.cache(functools.partial(_is_from_structs, file))
    return lambda value, where: _restored(value, where) if has_structs() else value


def _is_from_structs(file: Path) -> bool:
    """JSON Lines are taken to be so if the objects at each place all have the same fields."""
    if reader_of(file) in (parquet, arrow):
        return True
    fields_at: dict[tuple[str, ...], list[str]] = {}

    def is_regular(value: Any, place: tuple[str, ...]) -> bool:
        if isinstance(value, list):
            return all(is_regular(item, place) for item in value)
        if not isinstance(value, dict):
            return True
        if fields_at.setdefault(place, [*value]) != [*value]:
            return False
        return all(is_regular(item, (*place, name)) for name, item in value.items())

    return all(is_regular(row.fields, ()) for row in read_rows(file))


def _restored(value: Any, where: str) -> Any:
    """Returns the value without null fields, with whole numbers as integers, and dates as text."""
    if isinstance(value, list):
        return [_restored(item, where) for item in value]
    if isinstance(value, dict) and not isinstance(value, JsonObject):
        return {name: _restored(item, where) for name, item in value.items() if item is not None}
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if isinstance(value, datetime.datetime):  # Arrow's JSON reader makes one of a date too.
        if value.time() != datetime.time():
            raise UserError(
                f"{where} has the timestamp {value}, whose spelling the file has lost. Store tool "
                "calls and tools as JSON text, or use the JSON Lines that the file was made from."
            )
        return value.date().isoformat()
    return value
