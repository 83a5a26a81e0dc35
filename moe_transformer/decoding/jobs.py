"""One prompt's progress: its ids, its text so far, and when it ends."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from moe_transformer.data.rows import Piece
from moe_transformer.decoding.framing import Frame
from moe_transformer.decoding.options import Options
from moe_transformer.tasks import Image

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
        self.spell: Callable[[Sequence[int]], str] = frame.run.tokenizer.decode
        self.on_text: Callable[[str], None] | None = None
        self.has_stopped = False
        """At an end token or a stop string, rather than for want of room."""
        self._shown = 0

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
        ends = [i + 1 for i, token in enumerate(ids) if token in stop_ids]
        self.new += ids[: min(ends, default=None)]
        stops = self.options.stops
        text = self.spell(self.new) if stops or self.on_text else ""
        self.has_stopped = bool(ends) or any(stop in text for stop in stops)
        self.left = 0 if self.has_stopped else self.left - len(ids)
        if self.on_text:
            sure = _sure(text, stops) if self.left else _cut(text, stops)
            if len(sure) > self._shown:
                self.on_text(sure[self._shown :])
                self._shown = len(sure)

    def text(self) -> str:
        return _cut(self.spell(self.new), self.options.stops)


def _cut(text: str, stops: Sequence[str]) -> str:
    """Before the stop string that ends first, so that no later token can change the answer."""
    found = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
    return text[: min(found)[1]] if found else text


def _sure(text: str, stops: Sequence[str]) -> str:
    """Without part of a character at its end, or what may become a stop string."""
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    starts = (n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n]))
    return text[: len(text) - max(starts, default=0)]


def _budget(frame: Frame, prompt: Piece, options: Options) -> int:
    room, asked = frame.rows.length - len(prompt.tokens) + 1, options.max_new_tokens
    if isinstance(frame.task.targets, Image):
        return room
    if frame.task.inputs is None:
        return CONTINUATION_TOKENS if asked is None else asked
    return room if asked is None else min(room, asked)
