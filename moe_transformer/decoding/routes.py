"""What each layer did with each token of a text: its experts, and its attention."""

import collections
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.experimental.multihost_utils import process_allgather

from moe_transformer.core.errors import UserError
from moe_transformer.core.tasks import Image, Text
from moe_transformer.data.packing import NOTHING, Example
from moe_transformer.decoding.framing import Frame, choose_task
from moe_transformer.layers.layer import EXPERTS_PER_TOKEN
from moe_transformer.models import Batch, Model
from moe_transformer.runs import Run
from moe_transformer.runs.run import as_run

_ROWS, _TOKENS = 16, 2048
"""The most in one pass, unless a single row is longer."""


class _Choices(NamedTuple):
    token_ids: np.ndarray
    expert_ids: np.ndarray
    gates: np.ndarray


class Routes(_Choices):
    """One layer's choices for T tokens. It unpacks as its `token_ids`, `expert_ids` and `gates`."""

    token_ids: np.ndarray
    """[T]. -1 where a token is part of an image."""
    expert_ids: np.ndarray
    """[T, K]. -1 is no expert: the choice was dropped or skipped."""
    gates: np.ndarray
    """[T, K]."""
    logits: np.ndarray
    """[T, E]: the router's."""
    _computed: np.ndarray
    """[T]: how many of a token's choices computed anything."""

    @classmethod
    def of(cls, *arrays: np.ndarray) -> "Routes":
        routes = cls(*arrays[:3])
        routes.logits, routes._computed = arrays[3:]
        return routes


def route(
    run: Run | str | Path, text: Any, *, target: Any = None, task: str | None = None
) -> dict[str, Routes]:
    """For each layer with a router, in the order they run, the experts and gates of each token.

    A text longer than `train.seq_len` is cut as in evaluation. In a task with inputs, `text` is the
    input, a decoder reads `target`, and the start and end tokens are included.
    """
    frame = Frame(run := as_run(run), choose_task(run, task))
    inputs, targets = frame.task.inputs, frame.task.targets
    if inputs:
        wanted = NOTHING if target is None else frame.ids(target, targets, "the target")
        pieces = [frame.fitted(frame.rows.piece(frame.ids(text, inputs, "it"), wanted), "the text")]
        kept = slice(None)
    elif target is None:
        ids = frame.ids(text, targets, "the text")
        pieces = frame.rows.pieces(Example(NOTHING, ids), "the text")
        kept = slice(int(targets == Text()), None)  # The start token is none of the text's.
    else:
        raise UserError(f"this task is {frame.task.kinds}, so it takes a text and no target.")
    rows = max(min(_ROWS, len(pieces), _TOKENS // frame.rows.length), 1)
    padded = [*pieces, *[None] * (-len(pieces) % rows)]
    batches = (frame.batch(padded[i : i + rows]) for i in range(0, len(padded), rows))
    if not (found := routes_of(run, batches)):
        raise UserError(f"no layer of {run.directory} routes these tokens to experts.")
    return {
        layer: Routes.of(*(a[kept] for a in (*r, r.logits, r._computed)))
        for layer, r in found.items()
    }


def routes_of(run: Run, batches: Iterator[Batch]) -> dict[str, Routes]:
    """Of the real tokens of these batches, in order."""
    parts: dict[str, list[Any]] = {}
    for batch in batches:
        found = traces(run, batch, "routing")
        for layer in (key.rpartition("/")[0] for key in found if key.endswith("/gates")):
            ids_BxLxK, gates_BxLxK = found[f"{layer}/expert_ids"], found[f"{layer}/gates"]
            tokens_BxL, valid_BxL = slots(batch, layer, ids_BxLxK.shape[1])
            logits_BxLxE = found.get(f"{layer}/logits", gates_BxLxK[..., :0])
            computed_BxL = found.get(f"{layer}/{EXPERTS_PER_TOKEN}", (ids_BxLxK >= 0).sum(-1))
            arrays = tokens_BxL, ids_BxLxK, gates_BxLxK, logits_BxLxE, computed_BxL
            own = [a[valid_BxL] for a in arrays]
            parts.setdefault(layer, []).append(own)
    return {k: Routes.of(*map(np.concatenate, zip(*own, strict=True))) for k, own in parts.items()}


def traces(run: Run, batch: Batch, kind: str) -> dict[str, np.ndarray]:
    """Returns `Stats.traces` under `Context.trace = kind`, in the order of the layers."""
    with jax.set_mesh(run.mesh):
        return process_allgather(_traces(run.model, batch, kind), tiled=True)


def slots(batch: Batch, layer: str, length: int) -> tuple[np.ndarray, np.ndarray]:
    """[B, length] each: the ids of the tokens that a layer sees, and which of them are real."""
    task: Any = batch["task"]
    modality, tokens, segments = task.targets, batch["tokens"], batch["segments"]
    if layer.startswith("encoder/"):
        modality, tokens, segments = task.inputs, batch["inputs"], batch["input_segments"]
    valid_BxL = np.broadcast_to(segments > 0, (len(segments), length))
    return np.full(valid_BxL.shape, -1) if isinstance(modality, Image) else tokens, valid_BxL


@functools.partial(jax.jit, static_argnums=2)
def _traces(model: Model, batch: Batch, kind: str) -> dict[str, Array]:
    # JAX would sort the keys of a plain dict as text, which puts moe_16 before moe_2.
    return collections.OrderedDict(model.with_options(trace=kind)(batch)[2].traces)
