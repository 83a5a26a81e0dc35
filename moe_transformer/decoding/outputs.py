"""Finishes jobs: on the engine, by a beam search, or in one pass."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from moe_transformer.core.tasks import Label
from moe_transformer.data.packing import Piece
from moe_transformer.decoding.cached import predict, search
from moe_transformer.decoding.engine import Engine, bucket
from moe_transformer.decoding.framing import Frame
from moe_transformer.decoding.jobs import Job
from moe_transformer.decoding.options import Options
from moe_transformer.decoding.sampling import Sampler


def answers(frame: Frame, jobs: Iterable[Job], options: Options) -> Iterator[Job]:
    """Each when it is done, in order."""
    source = iter(jobs)
    is_one_pass = frame.rows.wiring == "aligned" or isinstance(frame.task.targets, Label)
    while chunk := list(itertools.islice(source, options.batch_size)):
        if not is_one_pass and options.beam == 1:
            rest = itertools.chain(chunk, source if len(chunk) == options.batch_size else ())
            yield from Engine(frame, len(chunk)).answer(rest, refill=options.refill)
            return
        with jax.set_mesh(frame.run.mesh):
            _at_once(frame, chunk) if is_one_pass else _search(frame, chunk, options)
        yield from chunk


def outputs(frame: Frame, prompts: Iterable[Piece], options: Options) -> Iterator[list[int]]:
    jobs = (Job(frame, piece, options, index) for index, piece in enumerate(prompts))
    return (job.new for job in answers(frame, jobs, options))


def _at_once(frame: Frame, jobs: Sequence[Job]) -> None:
    batch = frame.batch([job.piece for job in jobs])
    rows = [*jobs, *[jobs[0]] * (len(batch["tokens"]) - len(jobs))]
    seeds_Bx3 = np.array([job.seeds()[:3] for job in rows], np.uint32)
    ids_BxL = predict(frame.run.model, batch, seeds_Bx3, Sampler.stack([j.sampler for j in rows]))
    end = frame.rows.wiring == "aligned"  # The input's end token has no output.
    for job, ids in zip(jobs, process_allgather(ids_BxL, tiled=True).tolist(), strict=False):
        job.left = len(ids := ids[: len(job.piece.tokens) - end] if job.piece else [])
        job.add(ids, ())


def _search(frame: Frame, jobs: Sequence[Job], options: Options) -> None:
    window = frame.rows.length
    while live := [job for job in jobs if job.left]:
        longest = max(len(job.piece.tokens) for job in live)
        batch = frame.batch([j.piece if j.left else None for j in jobs], bucket(longest, window))
        budgets_B = np.zeros(len(batch["tokens"]), int)
        budgets_B[: len(jobs)] = [job.left and job.room(window) for job in jobs]
        new_BxS = search(
            frame.run.model,
            batch,
            budgets_B,
            size=options.beam,
            length_penalty=options.length_penalty,
            end_id=frame.stop_ids,
            max_length=bucket((batch["segments"].sum(1) + budgets_B).max(), window),
        )
        for job, new_S in zip(jobs, process_allgather(new_BxS, tiled=True), strict=False):
            if job.left:
                job.add(new_S[new_S >= 0].tolist(), frame.stop_ids)
                job.roll(window)
