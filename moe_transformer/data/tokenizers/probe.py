"""Knows a plug-in tokenizer by what it does, since its name and its state leave out its code."""

import contextlib
import reprlib
from collections.abc import Iterable
from typing import Protocol, Self

import numpy as np
import pydantic

_CHARACTERS = [chr(code) for code in range(0x180)]
_PHRASES = [
    "The quick brown fox jumps over the lazy dog.",
    "It's WHAT they'd said: \"don't\", twice!",
    "  two  spaces\tand a tab \r\n\n\nblank lines ",
    "0 12 345 6789 1,000,000.25 -7e-3",
    "def f(x_1):\n    return {x_1: [<b>, a/b]}",
    "caf\u00e9 cafe\u0301 \ufb01n \uff21",
    "\u041c\u0438\u0440 \u4e16\u754c \u0633\u0644\u0627\u0645 \U0001f600",
]
_TOKENS_IN_A_TEXT = 8


class _Tokenizer(Protocol):
    """What a probe asks of a `Tokenizer`, which stores one."""

    vocab_size: int
    end_id: int

    @property
    def start_ids(self) -> tuple[int, ...]: ...

    def encode(self, text: str) -> np.ndarray: ...

    def decode(self, ids: Iterable[int]) -> str: ...


class Probe(pydantic.BaseModel):
    """A tokenizer's special ids, and its ids for each of its tokens and for some fixed texts."""

    special_ids: dict[str, list[int]]
    ids_by_text: dict[str, list[int]]

    @classmethod
    def of(cls, tokenizer: _Tokenizer) -> Self:
        spellings = []
        for token in range(tokenizer.vocab_size):
            with contextlib.suppress(Exception):  # A plug-in may raise anything.
                spellings.append(tokenizer.decode([token]))
        starts = range(0, len(spellings), _TOKENS_IN_A_TEXT)
        groups = [spellings[start : start + _TOKENS_IN_A_TEXT] for start in starts]
        texts = [*_PHRASES, *spellings, *_CHARACTERS, *map("".join, groups), *map(" ".join, groups)]
        encoded = {text: _ids(tokenizer, text) for text in texts}
        ids_by_text = {text: ids for text, ids in encoded.items() if ids is not None}
        return cls(special_ids=_special_ids(tokenizer), ids_by_text=ids_by_text)

    def difference(self, tokenizer: _Tokenizer) -> str | None:
        """Describes the first thing that `tokenizer` does otherwise, if there is one."""
        for name, now in _special_ids(tokenizer).items():
            if (before := self.special_ids.get(name)) != now:
                return f"its {name} was {before}, and is {now}"
        for text, ids in self.ids_by_text.items():
            if (new_ids := _ids(tokenizer, text)) != ids:
                new = "an error" if new_ids is None else reprlib.repr(new_ids)
                return f"{reprlib.repr(text)} gave {reprlib.repr(ids)}, and gives {new}"
        return None


def _special_ids(tokenizer: _Tokenizer) -> dict[str, list[int]]:
    return {
        "vocab_size": [int(tokenizer.vocab_size)],
        "end_id": [int(tokenizer.end_id)],
        "start_ids": [int(token) for token in tokenizer.start_ids],
    }


def _ids(tokenizer: _Tokenizer, text: str) -> list[int] | None:
    """Returns None for a text that it cannot encode, such as one outside its alphabet."""
    try:
        text.encode()  # JSON cannot hold a lone surrogate.
        return [int(token) for token in tokenizer.encode(text)]
    except Exception:
        return None
