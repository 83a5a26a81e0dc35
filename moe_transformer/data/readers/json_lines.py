"""Reads the objects of a JSON Lines file."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path

from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.data.readers.formats import AtLine
from moe_transformer.data.readers.text import read_lines

_FORM = 'Each line must be one object, such as {"text": "..."}, with no [ ] around them all.'


@register.reader("jsonl")
@register.reader("ndjson")
@register.reader("json")
def json_lines(file: Path, wanted: Collection[str]) -> Iterator[AtLine]:
    """JSON Lines: an object on each line that is not blank."""
    for number, line in enumerate(read_lines(file), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
        except json.JSONDecodeError as error:
            cause = f"{error.msg}: column {error.colno}"
            raise UserError(f"{file}, line {number} is not valid JSON ({cause}). {_FORM}") from None
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{file}, line {number} cannot be read as JSON ({error}). {_FORM}"
            ) from None
        if not isinstance(fields, dict):
            raise UserError(f"{file}, line {number} is not a JSON object. {_FORM}")
        yield AtLine(number, fields)
