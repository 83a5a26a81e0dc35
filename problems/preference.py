"""Pairs of a better and a worse completion of one prompt."""

from typing import Any

from moe_transformer import UserError, register
from moe_transformer.data import Tokenizer, encode_completions
from moe_transformer.data.readers import Row

from ._message_tables import MessageTable
from ._messages import (
    AsWritten,
    given_fields,
    is_for_chat,
    lacking,
    text_or_messages,
    tools_of,
    turns_of,
    with_system,
)

_SIDES = "chosen", "rejected"


@register.problem
class Preference(MessageTable):
    """Rows of chosen, rejected and perhaps prompt from --data, as texts or messages, for DPO."""

    _registered_as = "preference"
    objective = "dpo"

    def read(self, row: Row, as_written: AsWritten) -> dict[str, Any]:
        fields = given_fields(row)
        if absent := [name for name in _SIDES if name not in fields]:
            raise lacking(row, f'"{absent[0]}"')
        if "prompt" not in fields and (
            others := fields.keys() & {"question", "instruction", "input"}
        ):
            is_whole = all(isinstance(fields[name], list) and fields[name][1:] for name in _SIDES)
            if not is_whole:
                raise UserError(f'{row.where} has "{min(others)}" and no "prompt". Rename it.')
        prompt, *sides = (
            text_or_messages(fields.get(name, ""), f'{row.where}: "{name}"', as_written)
            for name in ("prompt", *_SIDES)
        )
        if all(isinstance(part, str) for part in (prompt, *sides)) and not is_for_chat(row):
            return {"prompt": prompt, "completions": sides}
        is_text = isinstance(prompt, str)
        replies = [turns_of(side, "assistant") for side in sides]
        for name, reply in zip(_SIDES, replies, strict=True):
            if not reply or reply[-1]["role"] != "assistant":
                raise UserError(f'{row.where}: "{name}" must end with a reply by the assistant.')
        asked = turns_of(prompt, "user") if prompt else []
        # Whole chats may repeat the prompt. Beside those, a text is only a copy of what they ask.
        is_copy = is_text and any(reply[0]["role"] != "assistant" for reply in replies)
        if is_copy or all(reply[: len(asked)] == asked for reply in replies):
            asked = []
        asked, replies = _parted([asked + reply for reply in replies], len(asked))
        if not asked:
            raise UserError(f'{row.where} has no "prompt", and its two chats share no message.')
        return {
            "prompt": with_system(asked, fields, row.where),
            "completions": replies,
            "tools": tools_of(fields, row.where, as_written),
        }

    def encode(self, fields: dict[str, Any], tokenizer: Tokenizer) -> list[dict[str, Any]]:
        sides = encode_completions(tokenizer, **fields)
        return [{"tokens": ids, "mask": mask} for ids, mask in sides]


def _parted(chats: list[list[Any]], least: int) -> tuple[list[Any], list[list[Any]]]:
    """Returns the messages that two chats share before a reply, and the rest of each."""
    start = least
    while start < min(map(len, chats)) - 1 and chats[0][start] == chats[1][start]:
        if least and chats[0][start]["role"] == "assistant":
            break
        start += 1
    return chats[0][:start], [chat[start:] for chat in chats]
