"""How likely a run finds targets that are given to it."""

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_transformer.core.tasks import Text
from moe_transformer.data.packing import NOTHING, Piece
from moe_transformer.decoding.framing import Frame, OnError, attempt, choose_task
from moe_transformer.decoding.options import Options
from moe_transformer.decoding.packed import score_pieces
from moe_transformer.distributed import cluster
from moe_transformer.runs import Run
from moe_transformer.runs.run import as_run

_READ_AHEAD = 16


class _Pair(NamedTuple):
    log_prob: float
    """Of the whole target, in nats."""
    tokens: int


class Score(_Pair):
    """It unpacks as its `log_prob` and its `tokens`."""

    is_greedy = False
    """Whether each of the target's tokens is the likeliest."""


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
    while chunk := list(itertools.islice(numbered, batch_size * min(batch_size, _READ_AHEAD))):
        pieces = [
            attempt(on_error, _piece, frame, *pair, f"pair {number:,}") for number, pair in chunk
        ]
        windows = [_rolled(piece, frame.rows.length) if piece else [] for piece in pieces]
        found = iter(score_pieces(frame, [*itertools.chain(*windows)], batch_size))
        for piece, own in zip(pieces, windows, strict=True):
            parts = list(itertools.islice(found, len(own)))
            total = sum(part.log_prob for part in parts)
            result = Score(total, len(piece.targets)) if piece else Score(math.nan, 0)
            result.is_greedy = bool(piece) and all(part.is_greedy for part in parts)
            yield result


def _rolled(piece: Piece, window: int) -> list[Piece]:
    """Windows that have each target once. Past the first, one follows at least half a window."""
    length, first = len(piece.tokens), len(piece.tokens) - len(piece.targets)
    if length <= window:
        return [piece]
    windows, start = [], first
    while start < length:
        stop = min(max(start + (window + 1) // 2, window), length)
        tokens, targets = (
            piece.tokens[stop - window : stop],
            piece.targets[start - first : stop - first],
        )
        windows.append(Piece(NOTHING, tokens, targets))
        start = stop
    return windows


def _piece(frame: Frame, prompt: Any, target: Any, where: str) -> Piece:
    task, targets = frame.task, frame.ids(target, frame.task.targets, where)
    if task.inputs is None and task.targets == Text():
        if isinstance(prompt, str) and prompt != (bare := prompt.rstrip(" \t")):
            # Subwords start with their space, so it goes with the target.
            return _piece(frame, bare, prompt[len(bare) :] + target, where)
        before = frame.rows.piece(NOTHING, frame.ids(prompt, Text(), where)).tokens
        targets = frame.run.tokenizer.continuing.encode(target) if prompt else targets
        return Piece(NOTHING, np.append(before, targets)[:-1], targets)
    inputs = frame.ids(prompt if task.inputs else prompt or None, task.inputs, where)
    frame.rows.require_aligned(inputs, targets, where)
    return frame.fitted(frame.rows.piece(inputs, targets), where)
