"""Lays examples and text out as a model body wants them, and packs them into a batch's rows."""

import types
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from moe_transformer.core.batch import Batch
from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.core.tasks import PIXEL_START, Image, Label, Task, Text

NOTHING = np.zeros(0, np.int32)
NO_FIELDS: Mapping = types.MappingProxyType({})
MASK = "mask"
"""The field that says which targets are learned. In a batch it is `weights`."""


class Example(NamedTuple):
    """Tokens with named fields."""

    inputs: np.ndarray
    """Ids, a class's number, an image under a first axis of 1, or nothing."""
    targets: np.ndarray
    fields: Mapping[str, np.ndarray] = NO_FIELDS
    """A value for each target. With any, the targets have their own start and end tokens."""
    starts: np.ndarray = NOTHING
    """If the targets are several sequences, which share a row: where all but the first start."""


class Piece(NamedTuple):
    """A stretch of a row: an example as the model reads it, or a part of a text."""

    inputs: np.ndarray
    """What an encoder reads. An image is one slot."""
    tokens: np.ndarray
    targets: np.ndarray
    """Those of the last tokens, or for an aligned example the first."""
    fields: Mapping[str, np.ndarray] = NO_FIELDS
    """A value for each target."""
    starts: np.ndarray = NOTHING
    """If the tokens are several segments: where all but the first start."""

    @property
    def size(self) -> tuple[int, int]:
        return len(self.inputs), len(self.tokens)


Row = Sequence[Piece]


class Rows:
    """The layout of a task's rows. `fields` has the type of each array that examples add."""

    def __init__(
        self,
        config: Experiment,
        task: Task,
        end_id: int,
        seq_len: int,
        start_ids: Sequence[int] | None = None,
        fields: Mapping[str, np.dtype] = NO_FIELDS,
    ) -> None:
        self.task, self._fields = task, fields
        self._end = np.array([end_id], np.int32)
        self._start = self._end if start_ids is None else np.array(start_ids, np.int32)
        body = register.model[config.model.name]
        self.wiring = body.wiring(config) if task.inputs else "separate"
        self.input_length = 0
        if task.inputs and self.wiring == "separate":
            self.input_length = seq_len if task.inputs == Text() else 1
        self.length = seq_len
        if isinstance(task.targets, Label):
            self.length = max(self.input_length // 2, 1)
        if isinstance(task.targets, Image):
            self.length, self.order = task.targets.size, body.pixel_order(config, task)

    def piece(self, inputs: np.ndarray, targets: np.ndarray = NOTHING) -> Piece:
        """Lays out encoded values. With the first few targets, or none, its tokens are a prompt."""
        if self.task.inputs == Text():
            inputs = np.concatenate([inputs, self._end])
        if isinstance(self.task.targets, Label):
            return Piece(inputs, np.zeros(1, np.int32), targets)
        if isinstance(self.task.targets, Image):
            targets = targets.ravel()[self.order] if targets.ndim > 1 else targets
            return Piece(inputs, np.concatenate([[PIXEL_START], targets])[: self.length], targets)
        if self.wiring == "aligned":
            return Piece(NOTHING, inputs, targets)
        ended = np.append(targets, self._end)
        if self.wiring == "prepend":  # Only a start token of its own goes before an input.
            start = self._start[self._start != self._end]
            return Piece(NOTHING, np.concatenate([start, inputs, targets]), ended)
        if not (self._start.size or self.task.inputs) and targets.size:
            return Piece(inputs, targets, ended[1:])
        start = self._start if self._start.size else self._end
        return Piece(inputs, np.concatenate([start, targets]), ended)

    def pieces(self, example: Example, where: str) -> list[Piece]:
        """Lays out an example, or gives nothing if it is too long. A document is cut instead."""
        inputs, targets = example.inputs, example.targets
        self.require_aligned(inputs, targets, where)
        piece = _shifted(example) if example.fields else self.piece(inputs, targets)
        if self.task.inputs or example.fields:
            return [piece] if self.fits(piece) else []
        pieces = []
        if self.task.targets == Text() and len(piece.targets) == len(targets):
            # With no start token, the end token guesses the first one, in a segment of its own.
            pieces.append(Piece(NOTHING, self._end, targets[:1]))
        for start in range(0, len(piece.tokens), self.length):
            cut = slice(start, start + self.length)
            pieces.append(Piece(NOTHING, piece.tokens[cut], piece.targets[cut]))
        return pieces

    def fits(self, piece: Piece) -> bool:
        return len(piece.inputs) <= self.input_length and len(piece.tokens) <= self.length

    def require_aligned(self, inputs: np.ndarray, targets: np.ndarray, where: str) -> None:
        if self.wiring == "aligned" and len(inputs) != len(targets):
            raise UserError(
                f"{where} has {len(inputs)} input and {len(targets)} target tokens, and this model "
                "gives one output for each input. Use transformer_moe for such data."
            )

    def pack(self, pieces: Sequence[Piece]) -> list[Row]:
        """Returns rows that hold each piece once."""
        rows = self.first_fit([piece.size for piece in pieces])
        return [[pieces[index] for index in row] for row in rows]

    def first_fit(self, sizes: Sequence[tuple[int, int]]) -> list[list[int]]:
        """Puts each size, longest first, into the first row with room. Returns rows of indices."""
        rows: list[list[int]] = []
        input_room_R = np.full(len(sizes), self.input_length)
        room_R = np.full(len(sizes), self.length)
        for index in sorted(range(len(sizes)), key=lambda i: -sum(sizes[i])):
            inputs, tokens = sizes[index]
            candidates = slice(len(rows) + 1)
            row = ((input_room_R[candidates] >= inputs) & (room_R[candidates] >= tokens)).argmax()
            if row == len(rows):
                rows.append([])
            rows[row].append(index)
            input_room_R[row] -= inputs
            room_R[row] -= tokens
        return rows

    def collate(self, rows: Sequence[Row], length: int | None = None) -> Batch:
        """Returns the rows' arrays, padded with zeros. Each field is under its own name."""
        shape = len(rows), length or self.length
        tokens_BxL, targets_BxL = np.zeros((2, *shape), np.int32)
        weights_BxL = np.zeros(shape, np.float32)
        fields = {name: np.zeros(shape, dtype) for name, dtype in self._fields.items()}
        segments = _Segments(shape)
        for b, row in enumerate(rows):
            for piece in row:
                span = segments.append(b, len(piece.tokens), piece.starts)
                tokens_BxL[b, span] = piece.tokens
                first = span.start if self.wiring == "aligned" else span.stop - len(piece.targets)
                scored = b, slice(first, first + len(piece.targets))
                mask = piece.fields.get(MASK)
                targets_BxL[scored] = piece.targets if mask is None else piece.targets * mask
                weights_BxL[scored] = 1 if mask is None else mask
                for name, field_BxL in fields.items():
                    field_BxL[scored] = piece.fields[name]
        batch = {"tokens": tokens_BxL, "targets": targets_BxL, **segments.arrays()}
        batch["weights"] = weights_BxL
        return cast(Batch, batch | fields | self._collate_inputs(rows))

    def _collate_inputs(self, rows: Sequence[Row]) -> dict[str, np.ndarray]:
        if not self.input_length:
            return {}
        shape = len(rows), self.input_length
        image = self.task.inputs.shape if isinstance(self.task.inputs, Image) else ()
        inputs = np.zeros((*shape, *image), np.uint8 if image else np.int32)
        segments = _Segments(shape)
        for b, row in enumerate(rows):
            for piece in row:
                inputs[b, segments.append(b, len(piece.inputs))] = piece.inputs
        return {**segments.arrays("input_"), "inputs": inputs}


def _shifted(example: Example) -> Piece:
    """Makes each token but the first of its sequence the target of the one before it."""
    ids = example.targets
    is_target = np.ones(len(ids), bool)
    is_target[0] = is_target[example.starts] = False
    fields = {name: values[is_target] for name, values in example.fields.items()}
    starts = example.starts - np.arange(1, len(example.starts) + 1)
    return Piece(NOTHING, ids[:-1][is_target[1:]], ids[is_target], fields, starts)


class _Segments:
    """Fills rows from the left, and numbers their segments and the positions in each."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self._is_start_BxL = np.zeros(shape, bool)
        self._used = [0] * shape[0]

    def append(self, row: int, size: int, starts: np.ndarray = NOTHING) -> slice:
        """Returns the row's next `size` slots. Segments start at the first, and at `starts`."""
        first = self._used[row]
        self._used[row] += size
        self._is_start_BxL[row, first : first + 1] = True
        if len(starts):
            self._is_start_BxL[row, first + starts] = True
        return slice(first, first + size)

    def arrays(self, prefix: str = "") -> dict[str, np.ndarray]:
        column_L = np.arange(self._is_start_BxL.shape[1], dtype=np.int32)
        is_used_BxL = column_L < np.array(self._used)[:, None]
        segments_BxL = np.cumsum(self._is_start_BxL, axis=1, dtype=np.int32)
        positions_BxL = column_L - np.maximum.accumulate(self._is_start_BxL * column_L, axis=1)
        return {
            f"{prefix}segments": segments_BxL * is_used_BxL,
            f"{prefix}positions": positions_BxL * is_used_BxL,
        }
