"""A run's answer to each prompt: a continuation, a translation, a class or an image."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from moe_transformer.data.rows import NOTHING, Piece
from moe_transformer.decoding.framing import Frame, OnError, attempt, choose_task
from moe_transformer.decoding.options import Options
from moe_transformer.decoding.outputs import outputs
from moe_transformer.distributed import cluster
from moe_transformer.errors import UserError
from moe_transformer.runs import Run
from moe_transformer.runs.run import as_run
from moe_transformer.tasks import Image, Text

_log = logging.getLogger(__name__)


def generate(run: Run | str | Path, prompts: Iterable[Any], **options: Any) -> list[Any]:
    """The output for each prompt. The options are those of `stream`."""
    return [output for _, output in stream(run, prompts, **options)]


def stream(
    run: Run | str | Path,
    prompts: Iterable[Any],
    *,
    task: str | None = None,
    complete: np.ndarray | None = None,
    keep: float = 0.5,
    on_error: OnError = None,
    **options: Any,
) -> Iterator[tuple[Any, Any]]:
    """Each prompt with its output, in order, reading `batch_size` prompts at a time.

    A prompt is the task's input or, if it has none, the text to continue. A blank input gives "".
    An image that is generated starts with the share `keep` of the image `complete`.
    Given `on_error`, a prompt that cannot be answered is reported to it, and gives "".
    The other `options` are those of `moe decode`: see docs/decoding.md.
    """
    if isinstance(prompts, str):
        raise UserError("prompts is a list of strings: put a single one in brackets.")
    run = as_run(run)
    frame, chosen = Frame(run, choose_task(run, task)), Options(**options)
    chosen.sampler(frame.task)
    start = NOTHING if complete is None else _image_start(frame, complete, keep)
    cluster.require_same({"--task": task, "--keep": len(start), **dataclasses.asdict(chosen)})
    numbered = enumerate(prompts)
    while chunk := list(itertools.islice(numbered, chosen.batch_size)):
        pieces = [
            attempt(on_error, _piece, frame, prompt, start, f"prompt {i + 1:,}")
            for i, prompt in chunk
        ]
        results = outputs(frame, pieces, chunk[0][0], chosen)
        for (i, prompt), piece, ids in zip(chunk, pieces, results, strict=True):
            if piece and _ran_out_of_room(frame, ids, chosen):
                _log.warning(f"the answer to prompt {i + 1:,} is cut short by train.seq_len.")
            if frame.task.kinds == "nothing to text" and prompt:
                yield prompt, run.tokenizer.continuing.decode(ids)
            else:
                yield prompt, frame.value([*start, *ids]) if piece else ""


def _ran_out_of_room(frame: Frame, ids: list[int], options: Options) -> bool:
    is_answer = (
        frame.task.inputs and frame.task.targets == Text() and frame.rows.wiring != "aligned"
    )
    if not is_answer or len(ids) == options.max_new_tokens:
        return False
    return ids[-1] not in frame.run.tokenizer.stop_ids


def _image_start(frame: Frame, image: np.ndarray, keep: float) -> np.ndarray:
    if not isinstance(frame.task.targets, Image):
        raise UserError(f"only an image can be completed, and this task is {frame.task.kinds}.")
    if not 0 <= keep < 1:
        raise UserError(f"keep is {keep}: use a share from 0, and below 1.")
    whole = frame.ids(image, frame.task.targets, "the image to complete").ravel()
    return whole[frame.rows.order][: int(keep * len(whole))]


def _piece(frame: Frame, prompt: Any, start: np.ndarray, where: str) -> Piece | None:
    task, is_blank = frame.task, isinstance(prompt, str) and not prompt.strip()
    if task.inputs is None and task.targets == Text():
        return _continued(frame, frame.ids(prompt, Text(), where), where)
    if task.inputs is None and not (is_blank or prompt is None):
        raise UserError(f"this run draws images from nothing, so {where} must be empty.")
    if task.inputs and is_blank:
        return None
    inputs = frame.ids(prompt, task.inputs, where) if task.inputs else NOTHING
    return frame.fitted(frame.rows.piece(inputs, start)._replace(targets=NOTHING), where)


def _continued(frame: Frame, tokens: np.ndarray, where: str) -> Piece:
    if len(tokens) > (window := frame.rows.length):
        _log.warning(
            f"{where} has {len(tokens):,} tokens, and the model sees the last "
            f"{window:,} (train.seq_len)."
        )
    return Piece(NOTHING, frame.rows.piece(NOTHING, tokens).tokens[-window:], NOTHING)
