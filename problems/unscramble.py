"""Puts the tokens of a line of text back in order."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from moe_transformer import register
from moe_transformer.data import ExampleProblem, TextProblem, shuffled


@register.problem
class Unscramble(ExampleProblem):
    """Each line of text_file's --data, or else of python_stdlib, from its shuffled tokens."""

    metrics = ("exact_match",)

    def splits(self) -> Sequence[str]:
        return self._text.splits()

    def examples(self, split: str) -> Iterator[tuple[str, str]]:
        for document in self._text.documents(split):
            yield from ((line, line) for line in map(str.strip, _lines(document)) if line)

    def rearrange(
        self, inputs: np.ndarray, targets: np.ndarray, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        return inputs[shuffled(range(len(inputs)), len(inputs), seed)], targets

    @cached_property
    def _text(self) -> TextProblem:
        return register.problem["text_file" if self.path else "python_stdlib"](
            self.config, self.path
        )


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    rest: list[str] = []
    for piece in pieces:
        *whole, last = piece.split("\n")
        for end in whole:
            yield "".join([*rest, end])
            rest = []
        rest.append(last)
    yield "".join(rest)
