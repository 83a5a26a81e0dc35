"""Reads the objects of a JSON Lines file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_transformer import UserError
from moe_transformer.data import read_lines

from ._split_files import suffix

_EXAMPLE = 'Each line must be one object, such as {"text": "..."}, with no [ ] around them all.'


def is_json_lines(file: Path) -> bool:
    return suffix(file) in (".jsonl", ".ndjson", ".json")


def read_objects(file: Path, legacy: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """The place and the object of each line that is not blank."""
    for number, line in enumerate(read_lines(file, any_newline=legacy), 1):
        if line.strip():
            where = f"{file}, line {number}"
            yield where, _object(line, where)


def _object(line: str, where: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{where} is not valid JSON ({error.msg}: column {error.colno}). {_EXAMPLE}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} cannot be read as JSON ({error}). {_EXAMPLE}") from None
    if not isinstance(row, dict):
        raise UserError(f"{where} is not a JSON object. {_EXAMPLE}")
    return row
