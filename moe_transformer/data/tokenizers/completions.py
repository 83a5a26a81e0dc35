"""The ids of a prompt and its completions, which are all texts or all lists of messages."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from moe_transformer.data.tokenizers.chat import ChatTemplate
from moe_transformer.data.tokenizers.tokenizer import Tokenizer

template_of = functools.lru_cache(4)(ChatTemplate)


def encode_prompt(tokenizer: Tokenizer, prompt: Any, tools: Any = None) -> np.ndarray:
    """Returns what a model reads before it continues a text, or replies to messages."""
    if not isinstance(prompt, str):
        return template_of(tokenizer).prompt_ids(prompt, tools)
    ids = np.concatenate([tokenizer.start_ids, tokenizer.encode(prompt)]).astype(np.int32)
    return ids if len(ids) else np.array([tokenizer.end_id], np.int32)


def encode_completions(
    tokenizer: Tokenizer, prompt: Any, completions: Sequence[Any], tools: Any = None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns each completion's ids after the prompt's, and a mask that is true for its own.

    A text gets an end token. As a token may span the boundary, the completions start where the
    first of them departs from the prompt's ids. With no prompt, that is where they part.
    """
    wholes = [_whole(tokenizer, (prompt or each[:0]) + each, tools) for each in completions]
    shared = list(wholes)
    if prompt or len(wholes) == 1:
        shared.append(encode_prompt(tokenizer, prompt, tools))
    most = min(*map(len, shared), *(len(ids) - 1 for ids in wholes))
    is_same = (np.array([ids[:most] for ids in shared]) == wholes[0][:most]).all(0)
    start = int(is_same.cumprod().sum())
    if not start:  # A first token is no target.
        wholes, start = [np.insert(ids, 0, tokenizer.end_id) for ids in wholes], 1
    return [(ids, np.arange(len(ids)) >= start) for ids in wholes]


def _whole(tokenizer: Tokenizer, said: Any, tools: Any) -> np.ndarray:
    if not isinstance(said, str):
        return template_of(tokenizer).with_mask(said, tools)[0]
    ids = [*tokenizer.start_ids, *(own := tokenizer.encode(said).tolist())]
    return np.array(ids if own[-1:] == [tokenizer.end_id] else [*ids, tokenizer.end_id], np.int32)
