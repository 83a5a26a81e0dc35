"""Prompts whose completions a model samples itself, and which a reward scores."""

from typing import Any

import numpy as np

from moe_transformer import UserError, register
from moe_transformer.data import Tokenizer, encode_prompt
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


@register.problem
class Prompts(MessageTable):
    """Rows with a prompt from --data, as a text or messages, and what a reward reads, for GRPO."""

    _registered_as = "prompts"
    objective = "grpo"

    def read(self, row: Row, as_written: AsWritten) -> dict[str, Any]:
        if "prompt" not in (fields := given_fields(row)):
            raise lacking(row, '"prompt"')
        prompt = text_or_messages(fields["prompt"], f'{row.where}: "prompt"', as_written)
        if not prompt:
            raise UserError(f'{row.where} has an empty "prompt".')
        tools = tools_of(fields, row.where, as_written)
        if is_for_chat(row) or isinstance(prompt, list):
            prompt = with_system(turns_of(prompt, "user"), fields, row.where)
            if prompt[-1]["role"] == "assistant":
                raise UserError(f'{row.where}: "prompt" ends with the assistant\'s own reply.')
        others = {k: v for k, v in row.fields.items() if k.casefold() not in ("prompt", "tools")}
        return {"prompt": prompt, **({"tools": tools} if tools else {}), **others}

    def encode(self, fields: dict[str, Any], tokenizer: Tokenizer) -> tuple[np.ndarray, bool]:
        return prompt_alone(fields, tokenizer)


def prompt_alone(row: dict[str, Any], tokenizer: Tokenizer) -> tuple[np.ndarray, bool]:
    """What `moe report` and `moe prune` route. Training samples its own rows."""
    return np.append(
        encode_prompt(tokenizer, row["prompt"], row.get("tools")), tokenizer.end_id
    ), True
