"""Continuous batching: a prompt is prefilled into a free slot, and all the slots step together."""

import collections
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from moe_transformer.core import sharding
from moe_transformer.data.packing import NOTHING
from moe_transformer.decoding import cached
from moe_transformer.decoding.framing import Frame
from moe_transformer.decoding.jobs import Job
from moe_transformer.decoding.sampling import Sampler

_STEPS_BETWEEN_STOP_STRINGS = 4


class Engine:
    """Each slot holds `capacity` tokens, by default `train.seq_len`.

    One that `remembers` has one slot, and prefills only what a prompt adds to the one before.
    One that `records` gives each job its `trail`. Prompts are padded to `prompt_length`, if that is
    given. Where each run of `copies` jobs has one prompt, that is prefilled once.
    """

    def __init__(
        self,
        frame: Frame,
        slots: int,
        *,
        capacity: int | None = None,
        stop_ids: Sequence[int] = (),
        remembers: bool = False,
        records: bool = False,
        prompt_length: int | None = None,
        copies: int = 1,
    ) -> None:
        self._records, self._prompt_length, self._copies = records, prompt_length, copies
        self._frame, self._capacity = frame, capacity or frame.rows.length
        self._stop_ids, self._remembers = (*frame.stop_ids, *stop_ids), remembers
        self._jobs: list[Job | None] = [None] * slots
        self._spare = -slots % sharding.shards("batch", frame.run.mesh)
        self._slots: Any = None
        self._fed = NOTHING
        """What the first slot has read."""

    def answer(self, jobs: Iterable[Job], *, refill: bool = True) -> Iterator[Job]:
        """Each when it is done, in order. Without `refill`, it reads on only when all are done."""
        source, has_more, unsent = iter(jobs), True, collections.deque[Job]()
        self._jobs = [None] * len(self._jobs)
        while True:
            while unsent and not unsent[0].left:
                yield unsent.popleft()
            free = [place for place, job in enumerate(self._jobs) if not (job and job.left)]
            new: list[Job] = []
            if has_more and free and (refill or not unsent):
                unsent += (new := list(itertools.islice(source, len(free))))
                has_more = len(new) == len(free)
            if not unsent:
                return
            for place, job in zip(free, new, strict=False):
                self._jobs[place] = job
            self._advance({*free[: len(new)]}, pauses=refill and has_more)

    def _advance(self, fresh: set[int], pauses: bool) -> None:
        live = {place: job for place, job in enumerate(self._jobs) if job and job.left}
        for place, job in live.items():
            if not job.room(self._capacity):
                job.roll(self._capacity)
                fresh.add(place)
        with jax.set_mesh(self._frame.run.mesh):
            if waiting := {place: job.piece for place, job in live.items() if place in fresh}:
                self._prefill(waiting)
            new_BxS: Any = self._step(live, pauses) if live else None
        for place, job in live.items():
            ids, room = new_BxS[place][new_BxS[place] >= 0].tolist(), job.room(self._capacity)
            if self._remembers:
                is_last = len(ids) == room or ids[-1] in self._stop_ids
                self._fed = np.append(job.context(), ids[: len(ids) - is_last])
            job.add(ids, self._stop_ids)
        if self._records and (ended := {p: job for p, job in live.items() if not job.left}):
            trails = process_allgather(self._slots.trail, tiled=True)
            for place, job in ended.items():
                job.trail = jax.tree.map(operator.itemgetter(place), trails)

    def _prefill(self, pieces: dict[int, Any]) -> None:
        """Either of two shapes for each length: all the slots, or one."""
        before, known = None, len(self._fed)
        if self._remembers:
            ids, self._fed = pieces[0].tokens, (fed := self._fed)[:0]
            if 0 < known < len(ids) and np.array_equal(ids[:known], fed):
                before, pieces = self._slots, {0: pieces[0]._replace(tokens=ids[known:])}
        is_whole = self._slots is None or 2 * len(pieces) > len(self._jobs)
        for places in [range(len(self._jobs))] if is_whole else [[place] for place in pieces]:
            own = [pieces.get(place) for place in places]
            rows = self._prefilled(own, before)
            if self._slots is None or len(pieces) == len(self._jobs):
                self._slots = rows
                continue
            places_P = np.full(len(rows.lengths_B), len(self._jobs) + self._spare, np.int32)
            places_P[: len(own)] = [p if p in pieces else places_P[0] for p in places]
            self._slots = cached.insert(self._slots, rows, places_P)

    def _prefilled(self, pieces: list[Any], before: cached.Slots | None) -> cached.Slots:
        longest = max(len(piece.tokens) for piece in pieces if piece)
        length = self._prompt_length or bucket(longest, self._capacity)
        copies = self._copies if len(pieces) == len(self._jobs) else 1
        rows = cached.prefill(
            self._frame.run.model,
            self._frame.batch(pieces[::copies], length),
            before,
            max_length=self._capacity,
            records=self._records,
        )
        if copies == 1:
            return rows
        return cached.copied(
            rows, np.arange(len(pieces) + self._spare).clip(max=len(pieces) - 1) // copies
        )

    def _step(self, live: dict[int, Job], pauses: bool) -> Any:
        rows = [live.get(place) for place in range(len(self._jobs) + self._spare)]
        steps = min(
            1 if job.on_text else _STEPS_BETWEEN_STOP_STRINGS if job.options.stops else 2**30
            for job in live.values()
        )
        left_B = np.array([job.room(self._capacity) if job else 0 for job in rows], np.int32)
        orders = cached.Orders(
            left_B,
            Sampler.stack([job.sampler if job else Sampler.of(0) for job in rows]),
            np.array([job.seeds() if job else [0] * 4 for job in rows], np.uint32),
            np.array(self._stop_ids, np.int32),
            np.int32(min(steps, cached.MOST_STEPS)),
            np.bool(pauses),
        )
        slots, self._slots = self._slots, None  # It is consumed, even if the call is interrupted.
        self._fed = NOTHING
        self._slots, new_BxS = cached.step(self._frame.run.model, self._frame.task, slots, orders)
        return process_allgather(new_BxS, tiled=True)


def bucket(length: int, most: int) -> int:
    """Each shape is compiled anew, so a length is rounded up to 1, 32, or a power of 2 from 128."""
    rounded = 32 if length <= 32 else max(128, 1 << int(length - 1).bit_length())
    return 1 if length == 1 else min(most, rounded)
