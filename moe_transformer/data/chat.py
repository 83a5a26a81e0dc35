"""Chat templates: from messages to ids, and to the mask of what the assistant says."""

import datetime
import functools
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import numpy as np

from moe_transformer.data.hugging_face import HuggingFaceTokenizer
from moe_transformer.data.tokenizer import Tokenizer, to_utf8
from moe_transformer.errors import UserError

Message = Mapping[str, Any]
TEMPLATE_FILE = "chat_template.jinja"
_PLAIN = (
    "{{ start }}{% for message in messages %}"
    "{{ (message.role | capitalize) + ':\\n' + (message.content or '') }}"
    "{{ end if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
# Noncharacters, which no text is meant to hold.
_START, _END, _MARK = "\ufdd0", "\ufdd1", "\ufdd2mark\ufdd2"


class ChatTemplate:
    """A tokenizer's own, as transformers renders it, or else a plain one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._backend = tokenizer._backend if isinstance(tokenizer, HuggingFaceTokenizer) else None
        files = tokenizer.files if isinstance(tokenizer, HuggingFaceTokenizer) else {}
        names = "special_tokens_map.json", "tokenizer_config.json"
        settings = {
            k: v for name in names for k, v in json.loads(files.get(name, "{}")).items() if v
        }
        self.special_tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        own = files.get(TEMPLATE_FILE) or settings.get("chat_template")
        if isinstance(own, list):
            own = next((each["template"] for each in own if each["name"] == "default"), None)
        self.is_plain, self.source = not own, own or self._plain()

    def render(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = False, tools: Any = None
    ) -> str:
        asked = {"add_generation_prompt": add_generation_prompt, "tools": tools, "documents": None}
        try:
            return _compiled(self.source).render(messages=messages, **asked, **self.special_tokens)
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"the chat template fails on this conversation: {error}") from None

    def render_unfinished(self, messages: Sequence[Message]) -> str:
        """Up to the end of the last message's text, which a model is to continue."""
        marked = {**messages[-1], "content": messages[-1]["content"] + _MARK}
        return self.render([*messages[:-1], marked]).rpartition(_MARK)[0]

    def encode(self, text: str) -> np.ndarray:
        return self._with_spans(text, ())[0]

    def decode(self, ids: Sequence[int]) -> str:
        """Text that continues other text, without special tokens."""
        return "".join(self.between_special(self._tokenizer.continuing.decode(ids)))

    def between_special(self, text: str) -> list[str]:
        """The parts of a text that are not special tokens."""
        added = self._backend.get_added_tokens_decoder().values() if self._backend else ()
        special = "|".join(re.escape(token.content) for token in added if token.special)
        return [part for part in (re.split(special, text) if special else [text]) if part]

    def with_mask(self, messages: Sequence[Message], tools: Any = None) -> tuple[Any, Any]:
        """The ids, and which of them are the assistant's, each turn's end token included."""
        text = self.render(messages, tools=tools)
        turns = (i for i, message in enumerate(messages) if message["role"] == "assistant")
        spans = [self._span(messages, i, tools, text) for i in turns]
        ids, (starts, stops) = self._with_spans(text, [at for span in spans for at in span])
        mask = np.zeros(len(ids), bool)
        for start, stop in spans:
            mask |= (stops > start) & (starts < stop)
        last = np.flatnonzero(mask)[-1:]
        is_open = len(last) and ids[last[0]] not in self._ends.values()
        if (
            is_open and messages[-1]["role"] == "assistant"
        ):  # The template leaves it to a next turn.
            return np.insert(ids, last + 1, self._tokenizer.end_id), np.insert(mask, last + 1, 1)
        return ids, mask

    def turn_end_ids(self) -> tuple[int, ...]:
        """The token that the template ends a reply with, which a model's config may not name."""
        said = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        ids, mask = self.with_mask(said)
        return tuple(i for i in ids[mask][-1:].tolist() if i in self._ends.values())

    @functools.cached_property
    def _ends(self) -> dict[str, int]:
        """By spelling, the tokens that could end a turn."""
        if not self._backend:
            return {_END: self._tokenizer.end_id}
        ids = [*self._backend.get_added_tokens_decoder(), *self._tokenizer.stop_ids]
        spelled = {self._backend.id_to_token(i): i for i in ids}
        return {text: i for text, i in spelled.items() if text and text.strip()}

    def _span(self, messages: Sequence[Message], i: int, tools: Any, text: str) -> tuple[int, int]:
        """A template may change earlier turns as later ones come, so a mark finds the text."""
        render = functools.partial(self.render, tools=tools)
        prompt = render(messages[:i], add_generation_prompt=True) if i else ""
        is_call = bool(messages[i].get("tool_calls"))
        if is_call and (span := self._by_prefix(render(messages[: i + 1]), prompt, text)):
            return span
        mark = {k: v for k, v in messages[i].items() if k != "tool_calls"} | {"content": _MARK}
        before, found, after = render([*messages[:i], mark, *messages[i + 1 :]]).partition(_MARK)
        if not found:
            if span := self._by_prefix(render(messages[: i + 1]), prompt, text):
                return span
            raise UserError(f"the chat template does not show where message {i + 1} is.")
        start = _shared(before, text)
        stop = len(text) - _shared(after[::-1], text[start:][::-1])
        rest = text[stop:].lstrip()
        end = max((own for own in self._ends if rest.startswith(own)), key=len, default=None)
        stop = len(text) - len(rest) + len(end) if end else stop
        return min(start, len(prompt)) if i and text.startswith(prompt) else start, stop

    @staticmethod
    def _by_prefix(own: str, prompt: str, text: str) -> tuple[int, int] | None:
        fits = text.startswith(own := own.rstrip()) and text.startswith(prompt)
        return (len(prompt), len(own)) if fits else None

    def _with_spans(self, text: str, cuts: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """And `[2, N]`: the characters that each token is from, at least as finely as `cuts`."""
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
        ids, found = list[int](), list[tuple[int, int]]()
        for start, stop in itertools.pairwise(edges):
            part = text[start:stop]
            ids += (
                own := special[part]
                if part in special
                else self._tokenizer.continuing.encode(part).tolist()
            )
            found += [(start, stop)] * len(own)
        return np.array(ids, np.int32), np.array(found).reshape(-1, 2).T

    def _plain(self) -> str:
        start, end = _START, _END
        if self._backend:
            start = "".join(map(self._backend.id_to_token, self._tokenizer.start_ids))
            end = self._backend.id_to_token(self._tokenizer.end_id)
        names = {"start": start, "end": end}.items()
        return "".join(f"{{% set {n} = {_to_json(text)} %}}" for n, text in names) + _PLAIN


class _Generation(jinja2.ext.Extension):
    """transformers' tag around an assistant's text, which changes nothing that is rendered."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    now = datetime.datetime.now()
    return sandbox.from_string(
        source, {"raise_exception": _refuse, "strftime_now": lambda form: now.strftime(form)}
    )


def _shared(a: str, b: str) -> int:
    """How many characters they start with alike."""
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
