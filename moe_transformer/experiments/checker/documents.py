"""Random documents, and the ways to lay them out in a batch."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

ROWS = 4
VOCAB_SIZE = 61
_MEMORY = 5
"""The most memory vectors that a document has."""
_GARBAGE = 1e3
"""Large enough to show through a soft mask. Not NaN, which a mask may fairly multiply by 0."""


@dataclasses.dataclass(frozen=True)
class Document:
    """Everything that follows a document when it is moved."""

    x: np.ndarray
    tokens: np.ndarray
    probe: np.ndarray
    """[L, O]: the loss is the outputs' product with it."""
    memory: np.ndarray

    def __len__(self) -> int:
        return len(self.tokens)

    def changed(self, start: int, stop: int, other: "Document") -> Self:
        """With other ids and vectors from `start` to `stop`."""
        x, tokens = self.x.copy(), self.tokens.copy()
        x[start:stop] = other.x[start:stop]
        tokens[start:stop] += 1 + other.tokens[start:stop] % (VOCAB_SIZE - 1)
        return dataclasses.replace(self, x=x, tokens=tokens % VOCAB_SIZE)


Rows = Sequence[Sequence[Document]]


class Inputs(NamedTuple):
    x: np.ndarray
    tokens: np.ndarray
    probe: np.ndarray
    positions: np.ndarray
    segments: np.ndarray
    memory: np.ndarray
    memory_segments: np.ndarray

    def chunk(self, starts_B: np.ndarray, counts_B: np.ndarray, length: int) -> "Inputs":
        """Some tokens of each row, then copies of its last slot, which must be padding."""
        steps_L = np.arange(length)
        slots_BxL = np.where(steps_L < counts_B[:, None], starts_B[:, None] + steps_L, -1)
        rows_Bx1 = np.arange(len(slots_BxL))[:, None]
        names = ("x", "tokens", "probe", "positions", "segments")
        return self._replace(**{name: getattr(self, name)[rows_Bx1, slots_BxL] for name in names})


class Documents:
    """A seeded source of documents, with lengths that suit a subject's block sizes."""

    def __init__(self, block_sizes: Sequence[int], width: int, output_width: int):
        self.rng = np.random.default_rng(0)
        self.block_sizes, self.width, self.output_width = block_sizes, width, output_width
        self.block = max(block_sizes, default=1)
        self.length = max(3 * self.block + 2, 23)
        # Whole blocks, so that a layer that needs them breaks one promise and not all.
        self.row_length = (self.length // self.block + 1) * self.block

    def edges(self, blocks: int = 1) -> list[int]:
        """1, and one under, at and one over the first `blocks` multiples of each block size."""
        ends = (size * i for size in self.block_sizes for i in range(1, blocks + 1))
        return sorted({1, *(end + step for end in ends for step in (-1, 0, 1))} - {0})

    def draw(self, length: int) -> Document:
        return Document(
            x=self._normal(length, self.width),
            tokens=self.rng.integers(VOCAB_SIZE, size=length, dtype=np.int32),
            probe=self._normal(length, self.output_width),
            memory=self._normal(min(length + 1, _MEMORY - length % 2), self.width),
        )

    def ragged(self) -> Rows:
        """A long document, a packed row, one token, and a row of padding."""
        half = self.length // 2
        return [[self.draw(self.length)], [self.draw(half), self.draw(3)], [self.draw(1)], []]

    def lay_out(
        self, rows: Rows, shape: tuple[int, int] | None = None, *, garbage: bool = False
    ) -> Inputs:
        """Packs each row from its start. The rest is padding: zeros, or else garbage."""
        batch, length = shape = shape or (ROWS, self.row_length)

        def vectors(slots: int) -> np.ndarray:
            size = batch, slots, self.width
            return _GARBAGE * self._normal(*size) if garbage else np.zeros(size, np.float32)

        inputs = Inputs(
            x=vectors(length),
            tokens=self.rng.integers(VOCAB_SIZE if garbage else 1, size=shape, dtype=np.int32),
            probe=np.zeros((*shape, self.output_width), np.float32),
            positions=np.zeros(shape, np.int32),
            segments=np.zeros(shape, np.int32),
            memory=vectors(2 * length),
            memory_segments=np.zeros((batch, 2 * length), np.int32),
        )
        for row, documents in enumerate(rows):
            start = memory_start = 0
            for segment, document in enumerate(documents, 1):
                at = row, slice(start, start := start + len(document))
                inputs.x[at], inputs.tokens[at] = document.x, document.tokens
                inputs.probe[at], inputs.segments[at] = document.probe, segment
                inputs.positions[at] = np.arange(len(document))
                at = row, slice(memory_start, memory_start := memory_start + len(document.memory))
                inputs.memory[at], inputs.memory_segments[at] = document.memory, segment
        return inputs

    def _normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)
