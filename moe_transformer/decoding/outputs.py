"""The ids that a model gives for a batch of prompts, going on past the context where it must."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.multihost_utils import process_allgather

from moe_transformer.data.rows import Piece
from moe_transformer.decoding.cached import extend, predict, search
from moe_transformer.decoding.framing import Frame
from moe_transformer.decoding.options import Options
from moe_transformer.tasks import Image, Label

CONTINUATION_TOKENS = 128
"""How far a text is continued by default."""


def outputs(
    frame: Frame, prompts: Sequence[Piece | None], first: int, options: Options
) -> list[list[int]]:
    """The draws follow from the seed and a prompt's index, which starts at `first`."""
    with jax.set_mesh(frame.run.mesh):
        if frame.rows.wiring == "aligned" or isinstance(frame.task.targets, Label):
            return _at_once(frame, prompts, first, options)
        rows = [_Row(piece, _budget(frame, piece, options) if piece else 0) for piece in prompts]
        while any(row.left for row in rows):
            _extend(frame, rows, first, options)
    return [row.new for row in rows]


def _at_once(
    frame: Frame, prompts: Sequence[Piece | None], first: int, options: Options
) -> list[list[int]]:
    batch = frame.batch(prompts)
    keys_B = _keys(options.seed, first, np.zeros(len(batch["tokens"]), int))
    ids_BxL = predict(frame.run._model, batch, keys_B, sampler=options.sampler(frame.task))
    rows = zip(process_allgather(ids_BxL, tiled=True).tolist(), prompts, strict=False)
    end = frame.rows.wiring == "aligned"  # The input's end token has no output.
    return [ids[: len(piece.tokens) - end] if piece else [] for ids, piece in rows]


@dataclasses.dataclass
class _Row:
    prompt: Any
    left: int
    new: list[int] = dataclasses.field(default_factory=list)


def _budget(frame: Frame, prompt: Piece, options: Options) -> int:
    room, asked = frame.rows.length - len(prompt.tokens) + 1, options.max_new_tokens
    if isinstance(frame.task.targets, Image):
        return room
    if frame.task.inputs is None:
        return CONTINUATION_TOKENS if asked is None else asked
    return room if asked is None else min(room, asked)


def _extend(frame: Frame, rows: list[_Row], first: int, options: Options) -> None:
    """Fills each row's context up to the training length, and then keeps its later half.

    A model is only good at the positions that it was trained on.
    """
    window, model = frame.rows.length, frame.run._model
    stop_ids = (-1,) if isinstance(frame.task.targets, Image) else frame.run.tokenizer.stop_ids
    longest = max(len(row.prompt.tokens) for row in rows if row.left)
    pieces = [row.prompt if row.left else None for row in rows]
    batch = frame.batch(pieces, _bucket(longest, window))
    lengths_B = batch["segments"].sum(1)
    left_B, done_B = np.zeros((2, len(lengths_B)), int)
    left_B[: len(rows)], done_B[: len(rows)] = zip(
        *((r.left, len(r.new)) for r in rows), strict=True
    )
    budgets_B = np.minimum(left_B, window - lengths_B + 1)
    limits: Any = {
        "end_id": tuple(stop_ids),
        "max_length": _bucket((lengths_B + budgets_B).max(), window),
    }
    if options.beam > 1:
        beam = {"size": options.beam, "length_penalty": options.length_penalty}
        new_BxS = search(model, batch, budgets_B, **beam, **limits)
    else:
        keys_B, sampler = _keys(options.seed, first, done_B), options.sampler(frame.task)
        new_BxS = extend(model, batch, budgets_B, keys_B, sampler=sampler, **limits)
    for row, new_S in zip(rows, process_allgather(new_BxS, tiled=True), strict=False):
        new = new_S[new_S >= 0].tolist()
        stops = [i + 1 for i, token in enumerate(new) if token in stop_ids]
        row.left = 0 if stops else row.left - len(new)
        row.new += new[: min(stops, default=None)]
        if row.left:
            context = np.append(row.prompt.tokens, new)[-max(window // 2, 1) :]
            row.prompt = row.prompt._replace(tokens=context)


def _keys(seed: int, first: int, done_B: np.ndarray) -> Array:
    fold, indices_B = jax.random.fold_in, first + np.arange(len(done_B))
    return jax.vmap(lambda i, n: fold(fold(jax.random.key(seed), i), n))(indices_B, done_B)


def _bucket(length: int, window: int) -> int:
    """Each shape is compiled anew, so a length above 1 is rounded up to a power of two from 128."""
    return 1 if length == 1 else min(window, max(128, 1 << int(length - 1).bit_length()))
