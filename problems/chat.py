"""Conversations, in which a model learns what the assistant says."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_transformer import UserError, register
from moe_transformer.data import ChatTemplate, DataConfig, MaskedProblem, Tokenizer, split_pattern

from ._split_files import data_path, split_files
from ._tables import Row, is_table, read_rows

_ROLES = {name: name for name in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant"}
_LISTS = "messages", "conversations", "conversation"
_template = functools.lru_cache(4)(ChatTemplate)


@register.problem
class Chat(MaskedProblem):
    """Conversations from --data: rows of messages, of ShareGPT, or of prompt and completion."""

    def splits(self) -> tuple[str, ...]:
        return tuple(self._files)

    def files_read(self) -> list[Path]:
        return [file for files in self._files.values() for file in files]

    def examples(self, split: str) -> Iterator[tuple[None, str]]:
        return ((None, _as_text(row)) for row in self._rows(split))

    def tokenize(self, text: str, tokenizer: Tokenizer) -> tuple[Any, Any]:
        try:
            return _template(tokenizer).with_mask(**json.loads(text))
        except UserError as error:
            rows = (row for split in self._files for row in self._rows(split))
            where = next((row.where for row in rows if _as_text(row) == text), "a conversation")
            raise UserError(f"{where}: {error}") from None

    def _rows(self, split: str) -> Iterator[Row]:
        return (row for file in self._files[split] for row in read_rows(file, False))

    @functools.cached_property
    def _files(self) -> dict[str, list[Path]]:
        path = data_path(self.path, "chat", "a JSON Lines or Parquet file, or a folder of them")
        root, wanted = split_pattern(path)[0], ".jsonl, .parquet or .arrow files"
        return split_files(
            path, self.config[DataConfig], lambda f: is_table(f, root, False), wanted
        )


def _as_text(row: Row) -> str:
    text = json.dumps(_conversation(row), ensure_ascii=False, default=str)
    return Row(row.where, {"": text}).text("", "")


def _conversation(row: Row) -> dict[str, Any]:
    fields = {key.casefold(): value for key, value in row.fields.items() if value is not None}
    if name := next((name for name in _LISTS if name in fields), None):
        given = fields[name]
        if not isinstance(given, list):
            raise UserError(f'{row.where}: "{name}" must be a list of messages.')
    elif {"prompt", "completion"} <= fields.keys():
        given = [*_turns(fields["prompt"], "user"), *_turns(fields["completion"], "assistant")]
    else:
        raise UserError(
            f'{row.where} has no "messages", "conversations", or "prompt" and "completion". '
            f"Its fields are: {', '.join(name[:40] for name in list(row.fields)[:10]) or 'none'}."
        )
    messages = [_message(own, f"{row.where}, message {n}") for n, own in enumerate(given, 1)]
    roles = [message["role"] for message in messages]
    if "assistant" not in roles[1:]:
        raise UserError(f"{row.where} has no reply by the assistant, so nothing to learn.")
    if isinstance(fields.get("system"), str) and fields["system"] and "system" not in roles:
        messages.insert(0, {"role": "system", "content": fields["system"]})
    tools = fields.get("tools") or None
    try:
        return {
            "messages": messages,
            "tools": json.loads(tools) if isinstance(tools, str) else tools,
        }
    except ValueError as error:
        raise UserError(f'{row.where}: "tools" is not JSON ({error}).') from None


def _turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _message(given: Any, where: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise UserError(f'{where} must be an object with "role" and "content".')
    own = {key: value for key, value in given.items() if value is not None}
    role = own.pop("role", None) or own.pop("from", None)
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        shown = json.dumps(role, default=repr)[:40]
        raise UserError(f"{where} has the role {shown}. Use one of: {', '.join(_ROLES)}.")
    content = own.pop("content", own.pop("value", "" if own.get("tool_calls") else None))
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(f'{where} has {json.dumps(content, default=repr)[:40]} as its "content".')
    return {"role": _ROLES[role.strip().lower()], "content": content, **own}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
