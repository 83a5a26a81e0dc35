"""Scores pieces of many lengths in full passes: packed, and with logits only for their targets."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.multihost_utils import process_allgather

from moe_transformer.core import sharding
from moe_transformer.core.tasks import Task, Text
from moe_transformer.data.packing import NOTHING, Piece
from moe_transformer.decoding.engine import bucket
from moe_transformer.decoding.framing import Frame
from moe_transformer.kernels.rows import logsumexp
from moe_transformer.models import Batch, Model
from moe_transformer.models.layer_kinds import declared_breaks

_ROW_TOKENS, _TARGETS = 128, 128


class Scored(NamedTuple):
    log_prob: float
    is_greedy: bool


def score_pieces(frame: Frame, pieces: Sequence[Piece], batch_size: int) -> list[Scored]:
    """A pass has about `batch_size` times 128 tokens. Pieces with the same tokens share theirs."""
    sharing = collections.defaultdict[Any, list[int]](list)
    for index, piece in enumerate(pieces):
        if len(piece.targets):
            sharing[piece.inputs.tobytes(), np.asarray(piece.tokens, int).tobytes()].append(index)
    groups, totals_Nx2 = list(sharing.values()), np.zeros((len(pieces), 2))
    distinct = [pieces[group[0]]._replace(targets=NOTHING) for group in groups]
    with jax.set_mesh(frame.run.mesh):
        for length, rows in _passes(frame, distinct, batch_size):
            batch = frame.rows.collate([[distinct[i] for i in row] for row in rows], length)
            wanted: list[np.ndarray] = []
            for b, row in enumerate(rows):
                stops = np.cumsum([len(distinct[i].tokens) for i in row]).tolist()
                for i, stop in zip(row, stops, strict=True):
                    wanted += (_targets(frame, pieces[n], n, b, stop) for n in groups[i])
            x_BxLxD = _hidden(frame.run.model, {**batch, "task": frame.task})
            _add(totals_Nx2, frame, x_BxLxD, np.concatenate(wanted, 1))
    return [Scored(log_prob, not misses) for log_prob, misses in totals_Nx2.tolist()]


def _passes(frame: Frame, pieces: Sequence[Piece], batch_size: int) -> Any:
    """Each one's length, and the pieces in each of its rows. Few shapes occur."""
    packs, window = not any(declared_breaks(frame.run.model)), frame.rows.length
    is_flexible = frame.task.targets == Text() and not frame.rows.input_length
    left = sorted(range(len(pieces)), key=lambda i: -len(pieces[i].tokens))
    while left:
        longest = max(len(pieces[left[0]].tokens), _ROW_TOKENS if len(pieces) > 1 else 2)
        length = bucket(longest, window) if is_flexible else window
        layout = Frame(frame.run, frame.task, length).rows if is_flexible else frame.rows
        rows = layout.first_fit([pieces[i].size for i in left])
        rows = rows if packs else [[i] for i in range(len(left))]
        most = max(batch_size * _ROW_TOKENS // max(length, _ROW_TOKENS), 1)
        count = most if len(left) < len(pieces) else min(most, 1 << (len(rows) - 1).bit_length())
        count += -count % sharding.shards("batch", frame.run.mesh)
        # The rows that need this length, and as many more as fill the last pass.
        is_least = not is_flexible or length <= _ROW_TOKENS
        needed = sum(is_least or 2 * len(pieces[left[row[0]]].tokens) > length for row in rows)
        taken = [[left[i] for i in row] for row in rows[: -(-needed // count) * count]]
        for first in range(0, len(taken), count):
            yield length, (taken[first : first + count] + [[]] * count)[:count]
        done = {i for row in taken for i in row}
        left = [i for i in left if i not in done]


def _targets(frame: Frame, piece: Piece, number: int, row: int, stop: int) -> np.ndarray:
    """[4, T]: each one's piece, row, slot and id."""
    first = stop - len(piece.tokens if frame.rows.wiring == "aligned" else piece.targets)
    slots_T = first + np.arange(len(piece.targets))
    return np.stack(np.broadcast_arrays(number, row, slots_T, piece.targets))[:, piece.targets >= 0]


def _add(totals_Nx2: np.ndarray, frame: Frame, x_BxLxD: Array, wanted_4xT: np.ndarray) -> None:
    parts, count = [], wanted_4xT.shape[1]
    size = _TARGETS * sharding.shards("batch", frame.run.mesh)
    padded_3xT = np.pad(wanted_4xT[1:].astype(np.int32), ((0, 0), (0, -count % size)))
    for first in range(0, count, size):
        parts.append(_read(frame.run.model, frame.task, x_BxLxD, padded_3xT[:, first:][:, :size]))
    if parts:
        found_Tx2 = np.concatenate(process_allgather(parts, tiled=True))
        np.add.at(totals_Nx2, wanted_4xT[0], found_Tx2[:count])


@jax.jit
def _hidden(model: Model, batch: Batch) -> Array:
    return model(batch)[0]


@jax.jit
def _read(model: Model, task: Task, x_BxLxD: Array, wanted_3xT: Array) -> Array:
    """[T, 2]: each target's log-probability, and 1 if another id is likelier."""
    rows_T, slots_T, ids_T = wanted_3xT
    logits_TxV = model.logits(x_BxLxD[rows_T, slots_T, None], task)[:, 0]
    own_T = jnp.take_along_axis(logits_TxV, ids_T[:, None], 1)[:, 0]
    return jnp.stack([own_T - logsumexp(logits_TxV), logits_TxV.argmax(1) != ids_T], 1)
