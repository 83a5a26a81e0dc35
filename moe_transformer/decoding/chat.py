"""A conversation with a run, which keeps its cache between turns."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe_transformer.core.errors import UserError
from moe_transformer.data.packing import NOTHING, Piece
from moe_transformer.data.tokenizers.chat import ChatTemplate
from moe_transformer.data.tokenizers.chat_rendering import Message
from moe_transformer.decoding.engine import Engine
from moe_transformer.decoding.framing import Frame, language_task
from moe_transformer.decoding.jobs import Job
from moe_transformer.decoding.options import Options
from moe_transformer.runs import Run
from moe_transformer.runs.run import as_run

_log = logging.getLogger(__name__)
REPLY_TOKENS = 512


class Chat:
    """A conversation, whose `messages` are what was said.

    `options` are those of `generate`, but for a beam search's. Replies are greedy unless given a
    `temperature`, `top_k` or `top_p`.
    """

    def __init__(self, run: Run | str | Path, system: str | None = None, **options: Any) -> None:
        if all(options.get(name) is None for name in ("temperature", "top_k", "top_p")):
            options["temperature"] = 0
        run, self._options = as_run(run), Options(**options)
        self._frame, self._template = Frame(run, language_task(run)), ChatTemplate(run.tokenizer)
        self._options.sampler(self._frame.task)
        if self._options.beam > 1:
            raise UserError("a chat takes no beam.")
        ends = self._template.turn_end_ids()
        self._engine = Engine(self._frame, 1, stop_ids=ends, remembers=True)
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []

    def say(self, text: str, on_text: Callable[[str], None] | None = None) -> str:
        """The reply. `on_text` is given each part of it as it comes."""
        messages = [*self.messages, {"role": "user", "content": text}]
        ids, asked = self._fitted(messages), self._options.max_new_tokens
        most = min(REPLY_TOKENS if asked is None else asked, self._frame.rows.length - len(ids) + 1)
        options = dataclasses.replace(self._options, max_new_tokens=most)
        job = Job(self._frame, Piece(NOTHING, ids, NOTHING), options, len(messages))
        job.spell, job.on_text = self._template.spell_turn, on_text
        next(self._engine.answer([job]))
        if not job.has_stopped and most != asked:
            _log.warning(f"the reply is cut short at {most:,} tokens.")
        # As gpt-oss does, a model may mark off its answer by tokens that its template refuses.
        answer = "".join(self._template.between_special(job.text())[-1:])
        self.messages = [*messages, {"role": "assistant", "content": answer}]
        return job.text()

    def _fitted(self, messages: list[Message]) -> Any:
        """The prompt, without as many of the earliest turns as leave room for a reply."""
        window, asked = self._frame.rows.length, self._options.max_new_tokens
        room = min(window // 4, REPLY_TOKENS if asked is None else asked)
        starts = [i for i, message in enumerate(messages) if message["role"] == "user"]
        for start in starts:
            kept = [*messages[: starts[0]], *messages[start:]]
            ids = self._template.prompt_ids(kept)
            if len(ids) <= window - room:
                break
        if len(ids) > window:
            raise UserError(
                f"this message takes {len(ids):,} tokens, and train.seq_len is {window:,}. "
                "Shorten it, or raise that by --set."
            )
        if start > starts[0]:
            _log.info(f"the model no longer sees the first {starts.index(start)} turns.")
        return ids
