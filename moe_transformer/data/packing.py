"""Lays examples out in rows, as a model body wants them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.registry import register
from moe_transformer.core.tasks import PIXEL_START, Image, Label, Modality, Task, Text
from moe_transformer.data.problem import Batch
from moe_transformer.data.tokenizers.tokenizer import Tokenizer

NOTHING = np.zeros(0, np.int32)


class Piece(NamedTuple):
    """One segment of a row."""

    inputs: np.ndarray
    """What an encoder reads. An image is one slot."""
    tokens: np.ndarray
    targets: np.ndarray
    """Those of the last tokens, or for an aligned example the first. The loss mask is >= 0."""

    @property
    def size(self) -> tuple[int, int]:
        return len(self.inputs), len(self.tokens)


Row = Sequence[Piece]


def masked(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Both in one array: an id that the loss leaves out, as it must the first, is ~id."""
    return np.where(np.asarray(mask, bool) & (np.arange(len(ids)) > 0), ids, ~ids).astype(np.int32)


def is_masked(targets: np.ndarray) -> bool:
    return targets.ndim == 1 and targets.size > 0 and targets[0] < 0


def encode(value: Any, modality: Modality | None, tokenizer: Tokenizer, where: str) -> np.ndarray:
    if isinstance(modality, Label):
        if value not in modality.names:
            hint = suggest(value, modality.names)
            raise UserError(f"{where}: {value!r} is not one of this run's classes. {hint}")
        return np.array([modality.names.index(value)], np.int32)
    if isinstance(modality, Image):
        return value[None]
    return tokenizer.encode(value) if modality else NOTHING


class Rows:
    def __init__(
        self,
        config: Experiment,
        task: Task,
        end_id: int,
        seq_len: int,
        start_ids: Sequence[int] | None = None,
    ) -> None:
        self.task, self._end = task, np.array([end_id], np.int32)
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
        """Of encoded values. With the first few targets, or none, its tokens are a prompt."""
        if is_masked(targets):
            return Piece(NOTHING, np.maximum(targets, ~targets)[:-1], targets[1:])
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

    def fits(self, piece: Piece) -> bool:
        return len(piece.inputs) <= self.input_length and len(piece.tokens) <= self.length

    def require_aligned(self, inputs: np.ndarray, targets: np.ndarray, where: str) -> None:
        if self.wiring == "aligned" and len(inputs) != len(targets):
            raise UserError(
                f"{where} has {len(inputs)} input and {len(targets)} target tokens, and this model "
                "gives one output for each input. Use transformer_moe for such data."
            )

    def pieces(self, inputs: np.ndarray, targets: np.ndarray, where: str) -> list[Piece]:
        """None for an example that is too long. A document with no input is cut instead."""
        self.require_aligned(inputs, targets, where)
        piece = self.piece(inputs, targets)
        if self.task.inputs or is_masked(targets):
            return [piece] if self.fits(piece) else []
        cuts = (slice(i, i + self.length) for i in range(0, len(piece.tokens), self.length))
        # With no start token, the end token guesses the first one, in a segment of its own.
        unstarted = self.task.targets == Text() and len(piece.targets) == len(targets)
        first = [Piece(NOTHING, self._end, targets[:1])] if unstarted else []
        return first + [Piece(NOTHING, piece.tokens[cut], piece.targets[cut]) for cut in cuts]

    def pack(self, pieces: Sequence[Piece]) -> list[list[Piece]]:
        return [[pieces[i] for i in row] for row in self.first_fit([p.size for p in pieces])]

    def first_fit(self, sizes: Sequence[tuple[int, int]]) -> list[list[int]]:
        """The one packer: longest first, each into the first row with room. It gives indices."""
        rows: list[list[int]] = []
        inputs_R, tokens_R = (np.full(len(sizes), n) for n in (self.input_length, self.length))
        for index in sorted(range(len(sizes)), key=lambda i: -sum(sizes[i])):
            (inputs, tokens), some = sizes[index], slice(len(rows) + 1)
            at = ((inputs_R[some] >= inputs) & (tokens_R[some] >= tokens)).argmax()
            if at == len(rows):
                rows.append([])
            rows[at].append(index)
            inputs_R[at] -= inputs
            tokens_R[at] -= tokens
        return rows

    def collate(self, rows: Sequence[Row], length: int | None = None) -> Batch:
        names = "tokens", "targets", "segments", "positions", "weights"
        batch: Any = {
            name: np.zeros((len(rows), length or self.length), np.int32) for name in names
        }
        if self.input_length:
            shape = len(rows), self.input_length
            batch |= {k: np.zeros(shape, np.int32) for k in ("input_segments", "input_positions")}
            image = self.task.inputs.shape if isinstance(self.task.inputs, Image) else ()
            batch["inputs"] = np.zeros((*shape, *image), np.uint8 if image else np.int32)
        for b, row in enumerate(rows):
            stop = input_stop = 0
            for segment, (inputs, tokens, targets) in enumerate(row, 1):
                start, stop = stop, stop + len(tokens)
                batch["tokens"][b, start:stop] = tokens
                batch["segments"][b, start:stop] = segment
                batch["positions"][b, start:stop] = np.arange(len(tokens))
                first = start if self.wiring == "aligned" else stop - len(targets)
                batch["targets"][b, first : first + len(targets)] = np.maximum(targets, 0)
                batch["weights"][b, first : first + len(targets)] = targets >= 0
                if self.input_length:
                    at = b, slice(input_stop, input_stop := input_stop + len(inputs))
                    batch["inputs"][at], batch["input_segments"][at] = inputs, segment
                    batch["input_positions"][at] = np.arange(len(inputs))
        return batch | {"weights": batch["weights"].astype(np.float32)}
