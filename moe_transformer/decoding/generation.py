"""A run's answer to each prompt: a continuation, a translation, a class or an image."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.core.tasks import Image, Text
from moe_transformer.data.packing import NOTHING, Piece
from moe_transformer.decoding.framing import Frame, OnError, attempt, choose_task
from moe_transformer.decoding.jobs import Job
from moe_transformer.decoding.options import Options, Request
from moe_transformer.decoding.outputs import answers
from moe_transformer.distributed import cluster
from moe_transformer.runs import Run
from moe_transformer.runs.run import as_run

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
    on_text: Callable[[int, str], None] | None = None,
    **options: Any,
) -> Iterator[tuple[Any, Any]]:
    """Each prompt with its output, in order, working on `batch_size` prompts at a time.

    A prompt is the task's input or, if it has none, the text to continue. A blank input gives "".
    A `Request` is a prompt with options of its own.
    An image that is generated starts with the share `keep` of the image `complete`.
    Given `on_error`, a prompt that cannot be answered is reported to it, and gives "".
    `on_text` is given a prompt's index and each new part of its text, in whole characters.
    The other `options` are those of `moe decode`: see docs/decoding.md.
    """
    if isinstance(prompts, str | Request):
        raise UserError("prompts is a list of strings: put a single one in brackets.")
    run = as_run(run)
    frame, usual = Frame(run, choose_task(run, task)), Options(**options)
    usual.sampler(frame.task)
    start = NOTHING if complete is None else _image_start(frame, complete, keep)
    cluster.require_same({"--task": task, "--keep": len(start), **dataclasses.asdict(usual)})
    is_text = frame.task.targets == Text()

    def job(index: int, prompt: Any) -> Job:
        asked = prompt if isinstance(prompt, Request) else Request(prompt)
        piece = attempt(on_error, _piece, frame, asked.prompt, start, f"prompt {index + 1:,}")
        own = Job(frame, piece, asked.options(usual), index if asked.seed is None else 0)
        if own.options.stops and not is_text:
            raise UserError(f"only a text has stop strings, and this task is {frame.task.kinds}.")
        own.spell_after(frame, asked.prompt)
        own.on_text = functools.partial(on_text, index) if on_text and is_text else None
        return own

    read, shown = itertools.tee(prompts)
    done = answers(frame, itertools.starmap(job, enumerate(read)), usual)
    for number, (own, prompt) in enumerate(zip(done, shown, strict=False), 1):
        if own.piece and _ran_out_of_room(frame, own):
            _log.warning(f"the answer to prompt {number:,} is cut short by train.seq_len.")
        yield prompt, own.text() if is_text or not own.piece else frame.value([*start, *own.new])


def _ran_out_of_room(frame: Frame, job: Job) -> bool:
    task = frame.task
    is_answer = task.inputs and task.targets == Text() and frame.rows.wiring != "aligned"
    return bool(is_answer) and not job.has_stopped and len(job.new) != job.options.max_new_tokens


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
