"""Reads chat messages and tools from the fields of a row, in the forms that people store them."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from moe_transformer import UserError
from moe_transformer.data.readers import Row, read_rows, struct_restorer

_ROLES = {name: name for name in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "function": "tool"}
_WRITTEN_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")

AsWritten = Callable[[Any, str], Any]
"""From tools or calls as a file holds them, and their place, to what its author wrote."""


def read_as_json(file: Path, read: Callable[[Row, AsWritten], Any]) -> Iterator[tuple[str, str]]:
    """Yields each row's place, and what `read` makes of it as JSON."""
    restored = struct_restorer(file)

    def as_written(value: Any, where: str) -> Any:
        return _from_json(value, where) if isinstance(value, str) else restored(value, where)

    for row in read_rows(file):
        text = json.dumps(read(row, as_written), ensure_ascii=False, default=str)
        yield row.where, Row(row.where, {"": text}).text("", "")


def given_fields(row: Row) -> dict[str, Any]:
    return {key.casefold(): value for key, value in row.fields.items() if value is not None}


def is_for_chat(row: Row) -> bool:
    """Whether its texts are messages. A blank cell counts, so that a table's rows are all alike."""
    return any(key.casefold() in ("system", "tools") for key in row.fields)


def lacking(row: Row, what: str) -> UserError:
    names = ", ".join(name[:40] for name in list(row.fields)[:10]) or "none"
    return UserError(f"{row.where} has no {what}. Its fields are: {names}.")


def text_or_messages(value: Any, where: str, as_written: AsWritten) -> str | list[dict[str, Any]]:
    """A table's cell may hold messages as JSON. A number is its text."""
    if isinstance(value, str) and _WRITTEN_LIST.match(value):
        value = _from_json(value, where)
    if isinstance(value, dict):
        value = [value]
    if isinstance(value, list):
        return messages_of(value, where, as_written)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UserError(f"{where} is {_shown(value)}, and neither a text nor messages.")
    return str(value)


def messages_of(turns: list[Any], where: str, as_written: AsWritten) -> list[dict[str, Any]]:
    return [_message(turn, f"{where}, message {n}", as_written) for n, turn in enumerate(turns, 1)]


def with_system(messages: list[Any], fields: dict[str, Any], where: str) -> list[Any]:
    """Returns the messages after the row's field `system`, unless they have it already."""
    stated = [message["content"] for message in messages if message["role"] == "system"]
    if not isinstance(system := fields.get("system"), str) or not system or system in stated:
        return messages
    if stated:
        raise UserError(f'{where} has "system" and another system message. Keep one.')
    return [{"role": "system", "content": system}, *messages]


def turns_of(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def tools_of(fields: dict[str, Any], where: str, as_written: AsWritten) -> list[Any] | None:
    """`functions` is OpenAI's older name for them, without the wrapper of each."""
    name = "tools" if fields.get("tools") else "functions"
    if not fields.get(name):
        return None
    tools = as_written(fields[name], f'{where}: "{name}"') or []
    if not isinstance(tools, list):
        raise UserError(f'{where}: "{name}" must be a list.')
    if name == "functions":
        tools = [{"type": "function", "function": function} for function in tools]
    return tools or None


def _message(turn: Any, where: str, as_written: AsWritten) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise UserError(f'{where} must be an object with "role" and "content".')
    fields = {key: value for key, value in turn.items() if value is not None}
    role = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise UserError(f"{where} has the role {_shown(role)}. Use one of: {', '.join(_ROLES)}.")
    role = _ROLES[role.strip().lower()]
    if role == "assistant" and fields.get("weight", 1) not in (0, 1):
        raise UserError(f'{where} has the "weight" {_shown(fields["weight"])}. Use 0 or 1.')
    if fields.get("tool_calls"):
        fields["tool_calls"] = as_written(fields["tool_calls"], f'{where}: "tool_calls"')
    elif fields.get("function_call"):  # OpenAI's older form.
        function = as_written(fields.pop("function_call"), f'{where}: "function_call"')
        fields["tool_calls"] = [{"type": "function", "function": function}]
    if calls := fields.get("tool_calls"):
        _require_calls(calls, where)
    content = fields.pop("content", fields.pop("value", "" if calls else None))
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(f'{where} has {_shown(content)} as its "content".')
    return {"role": role, "content": content, **fields}


def _require_calls(calls: Any, where: str) -> None:
    if not isinstance(calls, list):
        raise UserError(f'{where}: "tool_calls" must be a list.')
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if not (function and name and isinstance(name, str)):
            raise UserError(f'{where} has a tool call with no "name": {_shown(call)}.')
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            arguments = _from_json(arguments, f'{where}: "arguments"')
        if not isinstance(arguments, dict):
            raise UserError(f'{where}: "arguments" is {_shown(arguments)}, not an object.')


def _from_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not JSON ({error}).") from None


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _shown(value: Any) -> str:
    return json.dumps(value, default=repr)[:40]
