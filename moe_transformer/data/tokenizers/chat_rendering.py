"""Runs one chat template as transformers does, on messages in the form that it expects."""

import datetime
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from moe_transformer.core.errors import UserError

Message = Mapping[str, Any]
MARK = "\ufdd2"
"""A noncharacter, which no text is meant to hold."""
_THINKING_FIELDS = "reasoning_content", "thinking", "reasoning"

# A small conversation, on which a template shows its habits. Mistral's wants ids of 9 characters.
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_FUNCTION = {"name": "look_up", "description": "Looks up.", "parameters": _PARAMETERS}
SAMPLE_TOOLS = [{"type": "function", "function": _FUNCTION}]
SAMPLE_REQUEST = {"role": "user", "content": "a"}
SAMPLE_REPLY = {"role": "assistant", "content": "b"}
SAMPLE_RESULT = {"role": "tool", "name": "look_up", "tool_call_id": "123456789", "content": "c"}
SAMPLE_CALL = {
    "id": "123456789",
    "type": "function",
    "function": {"name": "look_up", "arguments": {"key": "sample_value"}},
}


class Renderer:
    """A template's `source`, and the special tokens that it may name."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source, self._special_tokens = source, special_tokens

    def __call__(self, messages: Sequence[Message], tools: Any = None, prompt: bool = False) -> str:
        """Returns the text. With `prompt`, it ends with what opens the assistant's next turn."""
        asked = {"add_generation_prompt": prompt, "tools": tools, "documents": None}
        try:
            return _compiled(self.source).render(messages=messages, **asked, **self._special_tokens)
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"the chat template fails on this conversation: {error}") from None

    def adapted(self, messages: Sequence[Message]) -> list[Message]:
        """Returns the messages with their thinking and tool calls as this template reads them."""
        result: list[Message] = []
        for message in messages:
            fields = dict(message)
            thoughts = [fields[key] for key in _THINKING_FIELDS if fields.get(key) is not None]
            if thoughts:
                fields = {"thinking": thoughts[0], **fields, "reasoning_content": thoughts[0]}
            if fields.get("tool_calls"):
                fields = _in_form(fields, *self._call_form)
            else:  # Some templates only ask whether the field is there.
                fields.pop("tool_calls", None)
            result.append(fields)
        return result

    def require_shown(self, messages: Sequence[Message], tools: Any, prompt: bool = False) -> None:
        """Refuses a conversation of which the template would leave out a text, a call or the tools.

        Thinking is exempt: templates are meant to drop it once its turn is over.
        """
        numbers = itertools.count(907_185_263_000)  # No filter changes digits.
        tagged, parts = list[Message](), dict[str, str]()
        for place, message in enumerate(messages, 1):
            name, fields = f"message {place} ({message['role']})", dict(message)
            if calls := message.get("tool_calls"):
                tags = [str(next(numbers)) for _ in calls]
                fields["tool_calls"] = [*map(renamed, calls, tags)]
                parts |= {tag: f"tool call {n} of {name}" for n, tag in enumerate(tags, 1)}
            if isinstance(message.get("content"), str) and message["content"].strip():
                tag = str(next(numbers))
                fields["content"] += tag
                # Under gpt-oss, the text beside a call is thinking.
                if not (calls and tag in self([*tagged, fields], tools)):
                    parts[tag] = f"the text of {name}"
            tagged.append(fields)
        text = self(tagged, tools, prompt)
        for tag, part in parts.items():
            if tag not in text:
                raise UserError(
                    f"the chat template leaves out {part}. Move that to a message that it shows, "
                    "or use a tokenizer whose template has a place for it."
                )
        if tools and self(tagged, [*tools, *SAMPLE_TOOLS], prompt) == text:
            raise UserError(
                'the chat template leaves out "tools". Describe them in the system message instead.'
            )

    @functools.cached_property
    def _call_form(self) -> tuple[bool, str | None]:
        """Whether a call's arguments must be JSON text, and the content of a call with no text."""
        sample = {"role": "assistant", "tool_calls": [SAMPLE_CALL]}
        for no_content, as_text in itertools.product(("", None), (False, True)):
            try:
                text = self([SAMPLE_REQUEST, _in_form(sample, as_text, no_content)], SAMPLE_TOOLS)
            except UserError:
                continue
            is_python_repr = "{'key': 'sample_value'}" in text
            if "sample_value" in text and not is_python_repr:
                return as_text, no_content
        return False, ""


def renamed(call: Mapping[str, Any], suffix: str) -> dict[str, Any]:
    """Returns the call with `suffix` after its function's name."""
    return _with_function(call, name=f"{call.get('function', call).get('name')}{suffix}")


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's filter, which would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _with_function(call: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    """A call has its name and arguments under `function`, as OpenAI's do, or else directly."""
    if "function" in call:
        return {**call, "function": {**call["function"], **changes}}
    return {**call, **changes}


def _in_form(message: Message, as_text: bool, no_content: str | None) -> dict[str, Any]:
    calls = []
    for call in message["tool_calls"]:
        arguments = call.get("function", call).get("arguments") or {}
        if isinstance(arguments, str) and not as_text:
            try:
                arguments = json.loads(arguments)
            except ValueError as error:
                raise UserError(f"a tool call's arguments are not JSON ({error}).") from None
        elif as_text and not isinstance(arguments, str):
            arguments = to_json(arguments)
        calls.append(_with_function(call, arguments=arguments))
    return {**message, "content": message.get("content") or no_content, "tool_calls": calls}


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
    sandbox.filters["tojson"] = to_json
    now = datetime.datetime.now()
    return sandbox.from_string(
        source, {"raise_exception": _refuse, "strftime_now": lambda form: now.strftime(form)}
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
