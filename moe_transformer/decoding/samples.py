"""Outputs with all that training on them needs: their ids, log-probabilities and routes."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.core.tasks import Text
from moe_transformer.data.packing import NOTHING, Piece
from moe_transformer.data.tokenizers.completions import template_of
from moe_transformer.decoding.engine import Engine, bucket
from moe_transformer.decoding.framing import Frame, choose_task
from moe_transformer.decoding.jobs import Job
from moe_transformer.decoding.options import Options, Request
from moe_transformer.distributed import cluster
from moe_transformer.runs import Run
from moe_transformer.runs.run import as_run


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """An output of N tokens, after a prompt of P."""

    text: str
    prompt_ids: np.ndarray
    """[P], with any start token."""
    token_ids: np.ndarray
    """[N], with the end token if there is one."""
    log_probs: np.ndarray
    """[N]: at the temperature of the draw, or at 1 if it was greedy, before top-k and top-p."""
    routes: dict[str, np.ndarray]
    """By layer, [P + N - 1, K]: the experts that its router chose for each token that was read.
    -1 is no expert, and -2 marks a token that did not reach the layer."""
    has_stopped: bool
    """Whether it ended at an end token or a stop string, and was not cut short."""
    input_ids: np.ndarray = dataclasses.field(default_factory=NOTHING.copy)
    """What an encoder read."""


def sample(
    run: Run | str | Path,
    prompts: Iterable[Any],
    *,
    count: int = 1,
    task: str | None = None,
    **options: Any,
) -> list[Sample]:
    """Returns `count` outputs for each prompt, one prompt's after another's.

    The prompts and `options` are those of `generate`, with no beam. A prompt may also be a list of
    chat messages. An output ends where it would no longer fit `train.seq_len` with its prompt.
    """
    if isinstance(prompts, str | Request):
        raise UserError("prompts is a list: put a single one in brackets.")
    frame, usual = text_frame(as_run(run), task), Options(**options)
    if usual.beam > 1 or count < 1:
        raise UserError("sample takes no beam, and a count of 1 or more.")
    cluster.require_same({"--task": task, "count": count, **dataclasses.asdict(usual)})
    jobs: list[Job] = []
    requests = [each if isinstance(each, Request) else Request(each) for each in prompts]
    for number, asked in enumerate(requests, 1):
        piece = prompt_piece(frame, asked.prompt, f"prompt {number:,}")
        first = len(jobs) if asked.seed is None else 0
        for index in range(first, first + count):
            jobs.append(job := Job(frame, piece, asked.options(usual), index))
            job.left = min(job.left, frame.rows.length - len(piece.tokens) + 1)
            job.spell_after(frame, asked.prompt)
    if not jobs:
        return []
    longest = max(len(job.piece.tokens) + max(job.left - 1, 0) for job in jobs)
    # Prompts share a prefill only if their jobs start together and all have something to do.
    copies = count if all(job.left for job in jobs) else 1
    engine = Engine(
        frame,
        min(max(usual.batch_size // copies, 1) * copies, len(jobs)),
        capacity=bucket(max(longest, 2), frame.rows.length),
        stop_ids=turn_ends(frame, [asked.prompt for asked in requests]),
        records=True,
        copies=copies,
    )
    return list(samples_of(engine.answer(jobs, refill=usual.refill and copies == 1)))


def text_frame(run: Run, task: str | None) -> Frame:
    frame = Frame(run, choose_task(run, task))
    if frame.task.targets != Text() or frame.rows.wiring == "aligned":
        raise UserError(
            f"this needs a model that writes text token by token, unlike {run.directory}."
        )
    return frame


def prompt_piece(frame: Frame, prompt: Any, where: str) -> Piece:
    if frame.task.inputs:
        piece = frame.rows.piece(frame.ids(prompt, frame.task.inputs, where))
    elif isinstance(prompt, list):
        piece = Piece(NOTHING, template_of(frame.run.tokenizer).prompt_ids(prompt), NOTHING)
    else:
        piece = frame.rows.piece(NOTHING, frame.ids(prompt, Text(), where))
    return frame.fitted(piece._replace(targets=NOTHING), where)


def turn_ends(frame: Frame, prompts: Sequence[Any]) -> tuple[int, ...]:
    is_chat = any(isinstance(prompt, list) for prompt in prompts)
    return template_of(frame.run.tokenizer).turn_end_ids() if is_chat else ()


def samples_of(jobs: Iterable[Job]) -> Iterator[Sample]:
    """Of jobs that an engine has recorded."""
    for job in jobs:
        prompt_ids, ids = np.asarray(job.piece.tokens, np.int32), np.array(job.new, np.int32)
        read = len(prompt_ids) + len(ids) - 1
        log_probs, routes = job.trail or (np.zeros(0, np.float32), {})
        yield Sample(
            text=job.text(),
            prompt_ids=prompt_ids,
            token_ids=ids,
            log_probs=log_probs[len(prompt_ids) - 1 : read].copy(),
            routes={layer: ids_CxK[:read].copy() for layer, ids_CxK in routes.items()},
            has_stopped=job.has_stopped,
            input_ids=job.piece.inputs,
        )
