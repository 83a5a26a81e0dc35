"""Conversations, in which a model learns what the assistant says."""

import functools
from typing import Any

import numpy as np

from moe_transformer import UserError, register
from moe_transformer.data import ChatTemplate, Tokenizer
from moe_transformer.data.readers import Row

from ._message_tables import MessageTable
from ._messages import (
    AsWritten,
    given_fields,
    lacking,
    messages_of,
    tools_of,
    turns_of,
    with_system,
)

_LISTS = "messages", "conversations", "conversation"
_template = functools.lru_cache(4)(ChatTemplate)


@register.problem
class Chat(MessageTable):
    """Conversations from --data: rows of messages, of ShareGPT, or of prompt and completion."""

    _registered_as = "chat"

    def read(self, row: Row, as_written: AsWritten) -> dict[str, Any]:
        fields = given_fields(row)
        if name := next((name for name in _LISTS if name in fields), None):
            turns = fields[name]
            if not isinstance(turns, list):
                raise UserError(f'{row.where}: "{name}" must be a list of messages.')
        elif {"prompt", "completion"} <= fields.keys():
            turns = turns_of(fields["prompt"], "user") + turns_of(fields["completion"], "assistant")
        else:
            raise lacking(row, '"messages", "conversations", or "prompt" and "completion"')
        messages = messages_of(turns, row.where, as_written)
        replies = [message for message in messages[1:] if message["role"] == "assistant"]
        if not replies:
            raise UserError(f"{row.where} has no reply by the assistant, so nothing to learn.")
        if all(reply.get("weight") == 0 for reply in replies):
            raise UserError(f'{row.where} has "weight": 0 on every reply, so nothing to learn.')
        messages = with_system(messages, fields, row.where)
        return {"messages": messages, "tools": tools_of(fields, row.where, as_written)}

    def encode(self, fields: dict[str, Any], tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
        return _template(tokenizer).with_mask(**fields)
