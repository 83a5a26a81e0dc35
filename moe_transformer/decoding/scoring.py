"""How likely a run finds targets that are given to it."""

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from jax.experimental.multihost_utils import process_allgather

from moe_transformer.data.rows import NOTHING, Piece
from moe_transformer.decoding.framing import Frame, OnError, attempt, choose_task
from moe_transformer.decoding.options import Options
from moe_transformer.distributed import cluster
from moe_transformer.models import Batch, Model
from moe_transformer.runs import Run
from moe_transformer.runs.run import as_run
from moe_transformer.tasks import Text


class Score(NamedTuple):
    log_prob: float
    """Of the whole target, in nats."""
    tokens: int


def score(
    run: Run | str | Path,
    pairs: Iterable[tuple[Any, Any]],
    *,
    task: str | None = None,
    batch_size: int = 16,
    on_error: OnError = None,
) -> Iterator[Score]:
    """For each `(prompt, target)`, in order. A language model's target continues its prompt.

    Given `on_error`, a pair that cannot be scored is reported to it, and gets NaN.
    """
    run = as_run(run)
    frame, numbered = Frame(run, choose_task(run, task)), enumerate(pairs, 1)
    cluster.require_same(
        {"--task": task, "--batch-size": Options(batch_size=batch_size).batch_size}
    )
    while chunk := list(itertools.islice(numbered, batch_size)):
        pieces = [
            attempt(on_error, _piece, frame, *pair, f"pair {number:,}") for number, pair in chunk
        ]
        with jax.set_mesh(run.mesh):
            sums_B = process_allgather(_log_probs(run._model, frame.batch(pieces)), tiled=True)
        for total, piece in zip(sums_B, pieces, strict=False):
            yield Score(float(total), len(piece.targets)) if piece else Score(math.nan, 0)


def _piece(frame: Frame, prompt: Any, target: Any, where: str) -> Piece:
    task, targets = frame.task, frame.ids(target, frame.task.targets, where)
    if task.inputs is None and task.targets == Text():
        if isinstance(prompt, str) and prompt != (bare := prompt.rstrip(" \t")):
            # Subwords start with their space, so it goes with the target.
            return _piece(frame, bare, prompt[len(bare) :] + target, where)
        before = frame.rows.piece(NOTHING, frame.ids(prompt, Text(), where)).tokens
        targets = frame.run.tokenizer.continuing.encode(target) if prompt else targets
        return frame.fitted(Piece(NOTHING, np.append(before, targets)[:-1], targets), where)
    inputs = frame.ids(prompt if task.inputs else prompt or None, task.inputs, where)
    frame.rows.require_aligned(inputs, targets, where)
    return frame.fitted(frame.rows.piece(inputs, targets), where)


@jax.jit
def _log_probs(model: Model, batch: Batch) -> Array:
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    log_p_BxL = -model.from_logits(cross_entropy, model(batch)[0], batch)
    return (log_p_BxL * batch["weights"]).sum(1)
