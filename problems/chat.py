"""Conversations, in which a model learns what the assistant says."""

import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from moe_transformer import UserError, register
from moe_transformer.data import ChatTemplate, MaskedProblem, Tokenizer
from moe_transformer.data.readers import Row, read_rows, struct_restorer

from ._tables import TableProblem

_ROLES = {name: name for name in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "function": "tool"}
_LISTS = "messages", "conversations", "conversation"
_template = functools.lru_cache(4)(ChatTemplate)

AsWritten = Callable[[Any, str], Any]
"""From tools or calls as a file holds them, and their place, to what its author wrote."""


@register.problem
class Chat(TableProblem, MaskedProblem):
    """Conversations from --data: rows of messages, of ShareGPT, or of prompt and completion."""

    _registered_as = "chat"

    def examples(self, split: str) -> Iterator[tuple[None, str]]:
        return ((None, text) for _, text in self._conversations(split))

    def tokenize(self, text: str, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
        try:
            return _template(tokenizer).with_mask(**json.loads(text))
        except UserError as error:
            rows = (row for split in self._files for row in self._conversations(split))
            where = next((where for where, other in rows if other == text), "a conversation")
            raise UserError(f"{where}: {error}") from None

    def _conversations(self, split: str) -> Iterator[tuple[str, str]]:
        return (row for file in self._files[split] for row in _read(file))


def _read(file: Path) -> Iterator[tuple[str, str]]:
    """Yields each row's place, and its messages and tools as JSON."""
    restored = struct_restorer(file)

    def as_written(value: Any, where: str) -> Any:
        return _from_json(value, where) if isinstance(value, str) else restored(value, where)

    for row in read_rows(file):
        text = json.dumps(_conversation(row, as_written), ensure_ascii=False, default=str)
        yield row.where, Row(row.where, {"": text}).text("", "")


def _conversation(row: Row, as_written: AsWritten) -> dict[str, Any]:
    fields = {key.casefold(): value for key, value in row.fields.items() if value is not None}
    if name := next((name for name in _LISTS if name in fields), None):
        turns = fields[name]
        if not isinstance(turns, list):
            raise UserError(f'{row.where}: "{name}" must be a list of messages.')
    elif {"prompt", "completion"} <= fields.keys():
        turns = [*_turns(fields["prompt"], "user"), *_turns(fields["completion"], "assistant")]
    else:
        raise UserError(
            f'{row.where} has no "messages", "conversations", or "prompt" and "completion". '
            f"Its fields are: {', '.join(name[:40] for name in list(row.fields)[:10]) or 'none'}."
        )
    messages = [
        _message(turn, f"{row.where}, message {number}", as_written)
        for number, turn in enumerate(turns, 1)
    ]
    replies = [message for message in messages[1:] if message["role"] == "assistant"]
    if not replies:
        raise UserError(f"{row.where} has no reply by the assistant, so nothing to learn.")
    if all(reply.get("weight") == 0 for reply in replies):
        raise UserError(f'{row.where} has "weight": 0 on every reply, so nothing to learn.')
    if isinstance(system := fields.get("system"), str) and system:
        stated = [message["content"] for message in messages if message["role"] == "system"]
        if not stated:
            messages.insert(0, {"role": "system", "content": system})
        elif system not in stated:
            raise UserError(f'{row.where} has "system" and another system message. Keep one.')
    return {"messages": messages, "tools": _tools(fields, row.where, as_written)}


def _turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _tools(fields: dict[str, Any], where: str, as_written: AsWritten) -> list[Any] | None:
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
