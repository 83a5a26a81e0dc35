"""One prompt's progress: its ids, its text so far, and when it ends."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from moe_transformer.core.tasks import Image
from moe_transformer.data.packing import Piece
from moe_transformer.data.tokenizers.completions import template_of
from moe_transformer.decoding.framing import Frame
from moe_transformer.decoding.options import Options
from moe_transformer.decoding.transcript import Spell, Transcript, before_stop

CONTINUATION_TOKENS = 128
"""How far a text is continued by default."""


class Job:
    """With no `piece`, there is nothing to answer. `index` and the seed decide its draws."""

    def __init__(self, frame: Frame, piece: Piece | None, options: Options, index: int) -> None:
        self.options, self.index, self.sampler = options, index, options.sampler(frame.task)
        self.piece: Any = piece
        """What is prefilled next."""
        self.left = _budget(frame, piece, options) if piece else 0
        self.new: list[int] = []
        self.before = 0
        """How many of those came before the latest prefill."""
        self.spell: Spell = frame.run.tokenizer.decode
        self.on_text: Callable[[str], None] | None = None
        self.has_stopped = False
        """At an end token or a stop string, rather than for want of room."""
        self.trail: Any = None
        """Its row of the `Trail`, once an engine that records has finished it."""

    def spell_after(self, frame: Frame, prompt: Any) -> None:
        """Has a language model's text spelled as a reply to messages, or as what follows a text."""
        if frame.task.kinds == "nothing to text" and prompt:
            tokenizer, is_chat = frame.run.tokenizer, isinstance(prompt, list)
            self.spell = (
                template_of(tokenizer).spell_turn if is_chat else tokenizer.continuing.decode
            )

    def room(self, capacity: int) -> int:
        """The tokens that it may add before it ends, or needs another prefill."""
        return min(self.left, capacity - len(self.piece.tokens) - len(self.new) + self.before + 1)

    def seeds(self) -> list[int]:
        return [self.options.seed, self.index, self.before, len(self.new) - self.before]

    def context(self) -> np.ndarray:
        return np.append(self.piece.tokens, self.new[self.before :]).astype(np.int32)

    def roll(self, capacity: int) -> None:
        """Keeps the later half, as a model is only good at the positions that it was trained on."""
        self.piece = self.piece._replace(tokens=self.context()[-max(capacity // 2, 1) :])
        self.before = len(self.new)

    def add(self, ids: list[int], stop_ids: Sequence[int]) -> None:
        """Takes the ids up to an end token, or up to the one that completes a stop string."""
        self.left -= len(ids)
        new_text = ""
        for token in ids:
            self.new.append(token)
            if self.options.stops or self.on_text:
                new_text += self._transcript.add(token)
            if token in stop_ids or self._transcript.has_stop:
                self.has_stopped, self.left = True, 0
                break
        if not self.left:
            new_text += self._transcript.rest()
        if self.on_text and new_text:
            self.on_text(new_text)

    def text(self) -> str:
        return before_stop(self.spell(self.new), self.options.stops)

    @functools.cached_property
    def _transcript(self) -> Transcript:
        return Transcript(self.spell, self.options.stops)


def _budget(frame: Frame, prompt: Piece, options: Options) -> int:
    room, asked = frame.rows.length - len(prompt.tokens) + 1, options.max_new_tokens
    if isinstance(frame.task.targets, Image):
        return room
    if frame.task.inputs is None:
        return CONTINUATION_TOKENS if asked is None else asked
    return room if asked is None else min(room, asked)
