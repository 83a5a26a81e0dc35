"""Reads one text field from each row of a JSON Lines file."""

import json
from collections.abc import Iterator
from pathlib import Path

from moe_transformer import UserError
from moe_transformer.data import read_lines


def is_json_lines(file: Path) -> bool:
    return file.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json"))


def read_field(file: Path, key: str) -> Iterator[str]:
    """The rows' texts. A blank line or an empty text has nothing to give."""
    for number, line in enumerate(read_lines(file), 1):
        if line.strip() and (text := _field(line, key, f"{file}, line {number}")):
            yield text


def _field(line: str, key: str, where: str) -> str:
    example = f"Each line must be one object, such as {json.dumps({key: '...'})}."
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{where} is not valid JSON ({error.msg}: column {error.colno}). {example}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} cannot be read as JSON ({error}). {example}") from None
    if not isinstance(row, dict):
        raise UserError(f"{where} is not a JSON object. {example}")
    if key not in row:
        raise UserError(
            f'{where} has no field "{key}". Its fields are: {", ".join(list(row)[:10]) or "none"}. '
            "Name the one with the text by --set data.text_key=NAME."
        )
    text = row[key]
    if not isinstance(text, str):
        raise UserError(f'{where}: "{key}" is {json.dumps(text)[:40]}, not a string. {example}')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{where} has a lone surrogate, \\u{ord(text[error.start]):x}, which is half of a "
            "character. Remove it or complete the pair."
        ) from None
    return text
