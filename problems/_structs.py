"""Undoes what Arrow's structs do to JSON objects, as far as that can be done.

A struct gives every row the fields of all rows, with nulls, and one type for each field. That
shows in Parquet and Arrow files, and in the JSON Lines that `datasets` writes from them.
"""

import datetime
from pathlib import Path
from typing import Any

from moe_transformer import UserError

from ._columnar import JsonObject
from ._tables import is_columnar, read_rows


def is_from_structs(file: Path) -> bool:
    """JSON Lines are taken to be so if the objects at each place all have the same fields."""
    fields_at: dict[tuple[str, ...], list[str]] = {}

    def is_regular(value: Any, place: tuple[str, ...]) -> bool:
        if isinstance(value, list):
            return all(is_regular(item, place) for item in value)
        if not isinstance(value, dict):
            return True
        if fields_at.setdefault(place, [*value]) != [*value]:
            return False
        return all(is_regular(item, (*place, name)) for name, item in value.items())

    return is_columnar(file) or all(is_regular(row.fields, ()) for row in read_rows(file, False))


def restored(value: Any, where: str) -> Any:
    """Returns the value without null fields, with whole numbers as integers, and dates as text."""
    if isinstance(value, list):
        return [restored(item, where) for item in value]
    if isinstance(value, dict) and not isinstance(value, JsonObject):
        return {name: restored(item, where) for name, item in value.items() if item is not None}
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
