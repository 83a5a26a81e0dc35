"""Chat templates: from messages to ids, and to the mask of what the assistant says."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.data.tokenizers import tokenizer_config
from moe_transformer.data.tokenizers.chat_rendering import MARK, Message, Renderer, to_json
from moe_transformer.data.tokenizers.chat_turns import Turns
from moe_transformer.data.tokenizers.hugging_face import HuggingFaceTokenizer
from moe_transformer.data.tokenizers.tokenizer import Tokenizer, to_utf8

_PLAIN = (
    "{{ start }}{% for message in messages %}"
    "{{ (message.role | capitalize) + ':\\n' + (message.content or '') }}"
    "{{ end if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
# Noncharacters, for the tokens of a tokenizer that has no spelling for them.
_START, _END = "\ufdd0", "\ufdd1"


class ChatTemplate:
    """A tokenizer's own template, as transformers renders it, or else a plain one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._backend = tokenizer._backend if isinstance(tokenizer, HuggingFaceTokenizer) else None
        files = tokenizer.files if isinstance(tokenizer, HuggingFaceTokenizer) else {}
        named = tokenizer_config.named_tokens(tokenizer_config.read_settings(files))
        self.special_tokens = {name: token["content"] for name, token in named.items()}
        sources = tokenizer_config.chat_templates(files)
        self.is_plain = "default" not in sources
        self.source = sources.get("default") or self._plain()
        self._default = self._turns_of(self.source)
        tool_use = sources.get("tool_use")
        self._tool_use = self._turns_of(tool_use) if tool_use else self._default

    def render(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = False, tools: Any = None
    ) -> str:
        """Returns the conversation's text. Given `tools`, a `tool_use` template is preferred."""
        render = self._turns(tools).render
        return render(render.adapted(messages), tools, add_generation_prompt)

    def render_unfinished(self, messages: Sequence[Message]) -> str:
        """Returns the text up to the end of the last message's, which a model is to continue."""
        marked = {**messages[-1], "content": f"{messages[-1]['content']}{MARK} "}
        text, mark, rest = self.render([*messages[:-1], marked]).rpartition(MARK)
        if not mark:
            raise UserError("the chat template leaves out the message that is to be continued.")
        is_trimmed = not rest.startswith(" ")
        return text.rstrip() if is_trimmed else text

    def prompt_ids(self, messages: Sequence[Message], tools: Any = None) -> np.ndarray:
        """Returns the ids that ask for a reply. It refuses a message that would be left out."""
        render = self._turns(tools).render
        render.require_shown(render.adapted(messages), tools, prompt=True)
        return self.encode(self.render(messages, add_generation_prompt=True, tools=tools))

    @functools.cached_property
    def reply_header(self) -> str:
        """What a prompt has between the user's last text and the reply."""
        if not self._default.sample:
            return ""
        (*opening, request, _), tools = self._default.sample
        marked = [*opening, {**request, "content": MARK}]
        return self._default.render(marked, tools, prompt=True).rpartition(MARK)[2]

    def encode(self, text: str) -> np.ndarray:
        return self._with_spans(text, ())[0]

    def decode(self, ids: Sequence[int]) -> str:
        """Returns a reply's text, without special tokens."""
        return self.spell_reply(self.without_special(ids))

    def spell_reply(self, ids: Sequence[int]) -> str:
        """Returns a reply's text, without the space that a tokenizer or template puts before it."""
        if self._replies_follow_a_space:
            return self._tokenizer.continuing.decode(ids).removeprefix(" ")
        return self._tokenizer.decode(ids)

    def spell_turn(self, ids: Sequence[int]) -> str:
        """Returns a reply's text, without the token that ends its turn."""
        ends = self.turn_end_ids()
        return self.spell_reply([i for i in ids if i not in ends])

    def without_special(self, ids: Sequence[int]) -> list[int]:
        """Returns the ids that are not special tokens."""
        return [i for i in map(int, ids) if i not in self._special]

    def between_special(self, text: str) -> list[str]:
        """Returns the parts of a text that are not special tokens."""
        special = "|".join(map(re.escape, self._special.values()))
        return [part for part in (re.split(special, text) if special else [text]) if part]

    def with_mask(self, messages: Sequence[Message], tools: Any = None) -> tuple[Any, Any]:
        """Returns the ids, and which are learned: the assistant's turns, each with its end token.

        A turn with `weight: 0` is not learned. A message that would be left out is refused.
        """
        turns = self._turns(tools)
        messages = turns.render.adapted(messages)
        text = turns.render(messages, tools)
        turns.render.require_shown(messages, tools)
        spans = {
            index: turns.span(messages, index, tools, text)
            for index, message in enumerate(messages)
            if message["role"] == "assistant" and message.get("weight") != 0
        }
        ids, (starts, stops) = self._with_spans(text, [*itertools.chain(*spans.values())])
        mask = np.zeros(len(ids), bool)
        for start, stop in spans.values():
            mask |= (stops > start) & (starts < stop)
        if last_span := spans.get(len(messages) - 1):
            after = np.count_nonzero(starts < last_span[1])
            is_closed = after and mask[after - 1] and ids[after - 1] in self.turn_end_ids()
            if not is_closed:  # The template leaves that to the next turn.
                call_end = turns.call_end if messages[-1].get("tool_calls") else None
                end_id = self._end_candidates[call_end] if call_end else self._tokenizer.end_id
                return np.insert(ids, after, end_id), np.insert(mask, after, True)
        return ids, mask

    def turn_end_ids(self) -> tuple[int, ...]:
        """Returns the ids that end the assistant's turn, in training and wherever it is decoded.

        They are the model's stop ids, the tokenizer's `eos_token`, and the tokens with which the
        template ends a reply and a tool call.
        """
        ends = [*self._default.ends, *self._tool_use.ends]
        ids = [*self._tokenizer.stop_ids, *map(self._end_candidates.__getitem__, ends)]
        return tuple(dict.fromkeys(ids))

    @functools.cached_property
    def eos_id(self) -> int:
        """The id of the tokenizer's `eos_token`, which a model's stop ids may leave out."""
        spelling = self.special_tokens.get("eos_token")
        named = self._backend.token_to_id(spelling) if self._backend and spelling else None
        return self._tokenizer.end_id if named is None else named

    def _turns(self, tools: Any) -> Turns:
        return self._default if tools is None else self._tool_use

    def _turns_of(self, source: str) -> Turns:
        stop_ids = *self._tokenizer.stop_ids, self.eos_id
        stops = [text for text, i in self._end_candidates.items() if i in stop_ids]
        return Turns(Renderer(source, self.special_tokens), self._end_candidates, stops)

    @functools.cached_property
    def _end_candidates(self) -> dict[str, int]:
        """By spelling, the tokens that could end a turn."""
        if not self._backend:
            return {_END: self._tokenizer.end_id}
        ids = [*self._backend.get_added_tokens_decoder(), *self._tokenizer.stop_ids, self.eos_id]
        spelled = {self._backend.id_to_token(i): i for i in ids}
        return {text: i for text, i in spelled.items() if text and text.strip()}

    @functools.cached_property
    def _special(self) -> dict[int, str]:
        added = self._backend.get_added_tokens_decoder() if self._backend else {}
        return {i: token.content for i, token in added.items() if token.special}

    @functools.cached_property
    def _replies_follow_a_space(self) -> bool:
        if not self._default.sample:
            return False
        ids, mask = self.with_mask(*self._default.sample)
        return self._tokenizer.continuing.decode(ids[mask]).startswith(" ")

    def _with_spans(self, text: str, cuts: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids, and `[2, N]`: each one's characters, at least as finely as `cuts`."""
        to_utf8(text)
        if self._backend:
            encoded = self._backend.encode(text, add_special_tokens=False)
            spans = np.array(encoded.offsets).reshape(-1, 2).T
            # A token of spaces may be given no width, at their end.
            return np.array(encoded.ids, np.int32), spans - [[1], [0]] * (spans[0] == spans[1])
        special = {_START: self._tokenizer.start_ids, _END: (self._tokenizer.end_id,)}
        places = [i for i, character in enumerate(text) if character in special]
        # After each line too, so that a prompt has the ids that it had in training.
        lines = [i + 1 for i, character in enumerate(text) if character == "\n"]
        edges = sorted({0, len(text), *cuts, *lines, *places, *(i + 1 for i in places)})
        ids, token_spans = list[int](), list[tuple[int, int]]()
        encode = self._tokenizer.continuing.encode
        for start, stop in itertools.pairwise(edges):
            part = text[start:stop]
            part_ids = special[part] if part in special else encode(part).tolist()
            ids += part_ids
            token_spans += [(start, stop)] * len(part_ids)
        return np.array(ids, np.int32), np.array(token_spans).reshape(-1, 2).T

    def _plain(self) -> str:
        start, end = _START, _END
        if self._backend:
            start = "".join(map(self._backend.id_to_token, self._tokenizer.start_ids))
            end = self._backend.id_to_token(self._tokenizer.end_id)
        names = {"start": start, "end": end}.items()
        return "".join(f"{{% set {n} = {to_json(text)} %}}" for n, text in names) + _PLAIN
