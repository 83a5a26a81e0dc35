"""Finds where the assistant's turns start and end in the text of a chat template.

A template may change earlier turns as later ones come, so a turn cannot be found by rendering
the conversation up to it. It is found by changing the message, and seeing where the text changes.
"""

import functools
import os
from collections.abc import Collection, Sequence
from typing import Any

from moe_transformer.core.errors import UserError
from moe_transformer.data.tokenizers.chat_rendering import (
    MARK,
    SAMPLE_CALL,
    SAMPLE_REPLY,
    SAMPLE_REQUEST,
    SAMPLE_RESULT,
    SAMPLE_TOOLS,
    Message,
    Renderer,
    renamed,
)

Span = tuple[int, int]


class Turns:
    """Any of `tokens` could end a turn, and `stops` are known to. Both are spellings."""

    def __init__(self, render: Renderer, tokens: Collection[str], stops: Collection[str]) -> None:
        self.render, self._tokens, self._stops = render, tokens, stops

    def span(self, messages: Sequence[Message], index: int, tools: Any, text: str) -> Span:
        """Returns the characters of `text` that the model writes in this turn, with its end."""
        if messages[index].get("tool_calls"):
            start, _ = self._prompt_end(messages, index, tools, text)
            return start, self._closed(text, start, self._calls_end(messages, index, tools, text))
        start, stop = self._content(messages, index, tools, text)
        if index:
            prompt_end, is_whole = self._prompt_end(messages, index, tools, text)
            start = min(start, prompt_end) if is_whole else start
        return start, _past(text, stop, _next_token(text, stop, self._tokens))

    @property
    def ends(self) -> list[str]:
        """The tokens at which a turn is over."""
        return [*self._stops, *self.reply_ends, *filter(None, [self.call_end])]

    @functools.cached_property
    def sample(self) -> tuple[list[Message], Any] | None:
        """The shortest conversation that the template accepts, and its tools."""
        exchange: list[Message] = [SAMPLE_REQUEST, SAMPLE_REPLY]
        system = {"role": "system", "content": "s"}
        samples = (exchange, None), ([system, *exchange], None), (exchange, SAMPLE_TOOLS)
        for messages, tools in samples:
            try:
                self.render.require_shown(messages, tools)
            except UserError:
                continue
            return messages, tools
        return None

    @functools.cached_property
    def reply_ends(self) -> list[str]:
        """The tokens after the last reply and after an earlier one, which may differ.

        One that also occurs within a reply is left out, as that which ends gpt-oss's thinking.
        """
        if not self.sample:
            return []
        (*opening, reply), tools = self.sample
        exchange = self.render.adapted([*opening, {**reply, "thinking": MARK * 2}])
        ends, thinking = [], ""
        for messages in (exchange, [*exchange, SAMPLE_REQUEST]):
            try:
                text = self.render(messages, tools)
            except UserError:  # The template allows only one exchange.
                break
            start, stop = self._content(messages, len(opening), tools, text)
            thinking = thinking or text[:start].partition(MARK * 2)[2]
            token = _next_token(text, stop, self._tokens)
            if token and token not in thinking:
                ends.append(token)
        return ends

    @functools.cached_property
    def call_end(self) -> str | None:
        """The token that ends a turn of tool calls, if the template shows calls."""

        def conversation(calls: int) -> list[Message]:
            turn = {"role": "assistant", "tool_calls": [SAMPLE_CALL] * calls}
            return self.render.adapted([SAMPLE_REQUEST, turn, SAMPLE_RESULT])

        try:
            text = self.render(conversation(1), SAMPLE_TOOLS)
            stop = self._calls_end(conversation(1), 1, SAMPLE_TOOLS, text)
        except UserError:
            return None
        known = [*self._stops, *self.reply_ends]
        if token := _last_token(text, stop, known) or _next_token(text, stop, known):
            return token
        last = _last_token(text, stop, self._tokens)
        try:
            with_two_calls = self.render(conversation(2), SAMPLE_TOOLS)
        except UserError:  # The template allows only one.
            with_two_calls = text
        if last and with_two_calls.count(last) == text.count(last):  # Else it closes each call.
            return last
        return _next_token(text, stop, self._tokens)

    def _content(self, messages: Sequence[Message], index: int, tools: Any, text: str) -> Span:
        changed = [*messages]
        changed[index] = {**messages[index], "content": MARK}
        other = self.render(changed, tools)
        if other == text:
            raise UserError(f"the chat template leaves out message {index + 1}.")
        start = _shared(text, other)
        return start, len(text) - _shared(text[start:][::-1], other[start:][::-1])

    def _prompt_end(
        self, messages: Sequence[Message], index: int, tools: Any, text: str
    ) -> tuple[int, bool]:
        """Returns where `text` leaves the prompt for this turn, and whether that is at its end."""
        prompt = self.render(messages[:index], tools, prompt=True)
        if text.startswith(prompt) or not index:
            return _shared(text, prompt), True
        marked = _marked(messages, index - 1)
        header = prompt[_shared(prompt, self.render(marked[:index], tools, prompt=True)) :]
        header_start = _shared(text, self.render(marked, tools))
        length = _shared(header, text[header_start:])
        return header_start + length, length == len(header)

    def _calls_end(self, messages: Sequence[Message], index: int, tools: Any, text: str) -> int:
        """Returns where `text` has the end of what this turn of calls is when nothing follows."""
        marked = _marked(messages, index)
        name_end = _shared(text, self.render(marked, tools))
        if name_end == len(text):
            raise UserError(f"the chat template leaves out a tool call of message {index + 1}.")
        alone = self.render(messages[: index + 1], tools)
        rest = alone[_shared(alone, self.render(marked[: index + 1], tools)) :].rstrip()
        return name_end + _shared(rest, text[name_end:])

    def _closed(self, text: str, start: int, stop: int) -> int:
        """Moves `stop` to just after the token that ends this turn of calls."""
        if _last_token(text, stop, self.ends):
            return stop
        if token := _next_token(text, stop, self.ends):
            return _past(text, stop, token)
        # A template may put more after the end of the last turn, which then starts like the next.
        places = [(text.rfind(end, start, stop), end) for end in self.ends]
        return max((place + len(end) for place, end in places if place >= 0), default=stop)


def _marked(messages: Sequence[Message], index: int) -> list[Message]:
    """Returns the messages with a mark late in one: after its last call's name, or its text."""
    message = dict(messages[index])
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [*calls[:-1], renamed(calls[-1], MARK)]
    else:
        message["content"] += MARK
    return [*messages[:index], message, *messages[index + 1 :]]


def _next_token(text: str, place: int, tokens: Collection[str]) -> str | None:
    rest = text[place:].lstrip()
    return max(filter(rest.startswith, tokens), key=len, default=None)


def _last_token(text: str, place: int, tokens: Collection[str]) -> str | None:
    return max(filter(text[:place].endswith, tokens), key=len, default=None)


def _past(text: str, place: int, token: str | None) -> int:
    return text.index(token, place) + len(token) if token else place


def _shared(a: str, b: str) -> int:
    """Returns how many characters they start with alike."""
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071
