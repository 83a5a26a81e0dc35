"""Samples completions of a split's prompts, in shapes that stay the same, and scores them."""

import itertools
import json
import logging
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from moe_transformer.core import sharding
from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.data import Dataset, encode_prompt, shuffled
from moe_transformer.data.packing import NOTHING, Piece
from moe_transformer.decoding.engine import Engine, bucket
from moe_transformer.decoding.framing import Frame, language_task
from moe_transformer.decoding.jobs import Job
from moe_transformer.decoding.options import Options
from moe_transformer.decoding.samples import Sample, samples_of, turn_ends
from moe_transformer.distributed import cluster
from moe_transformer.runs import Run
from moe_transformer.training.post_training.settings import GRPOConfig

_log = logging.getLogger(__name__)
_SURVEYED = 4096


class Prompt(NamedTuple):
    text: str
    """The row, as JSON."""
    ids: np.ndarray

    @property
    def row(self) -> dict[str, Any]:
        """A copy, which a reward may change."""
        return json.loads(self.text)


class Prompts:
    """One that leaves no room for `grpo.max_new_tokens` in `train.seq_len` is left out."""

    def __init__(self, config: Experiment, dataset: Dataset, split: str) -> None:
        self._config, self._own = config, config[GRPOConfig]
        self._source, self._tokenizer = dataset.source(split), dataset.tokenizer
        self._name = f"the {split} split of {dataset.name}"
        self._room = config.train.seq_len - self._own.max_new_tokens + 1
        self._longest = self._survey()

    def __len__(self) -> int:
        return len(self._source)

    def fitting(self, index: int) -> Prompt | None:
        row = json.loads(text := self._source[index][1])
        ids = encode_prompt(self._tokenizer, row["prompt"], row.get("tools"))
        return Prompt(text, ids) if len(ids) <= self._room else None

    def at(self, place: int, seed: int) -> Prompt:
        """Returns that of an endless shuffled stream. Other shuffles fill in for the overlong."""
        indices = (
            shuffled(range(place, place + 1), len(self), seed + 2**32 * n)
            for n in itertools.count()
        )
        return next(filter(None, (self.fitting(int(index[0])) for index in indices)))

    def _survey(self) -> int:
        """Returns the longest length in a sample, which is all of a small split."""
        indices = shuffled(range(min(len(self), _SURVEYED)), len(self), 0).tolist()
        lengths = [len(prompt.ids) for prompt in map(self.fitting, indices) if prompt]
        if overlong := len(indices) - len(lengths):
            message = (
                f"{overlong:,} of {len(indices):,} prompts in {self._name} leave no room for "
                f"grpo.max_new_tokens={self._own.max_new_tokens} in "
                f"train.seq_len={self._config.train.seq_len}"
            )
            if not lengths:
                raise UserError(f"{message}. Lower the one, or raise the other.")
            _log.warning("%s, and are left out.", message)
        return max(lengths)

    def lengths(self, run: Run, prompts: Sequence[Prompt]) -> tuple[int, int]:
        """Returns those of a prefill and of a row, which only an unusually long prompt changes."""
        longest, most = max(len(prompt.ids) for prompt in prompts), self._config.train.seq_len
        longest = self._longest if longest <= self._longest else bucket(longest, self._room)
        unit = math.lcm(4, sharding.shards("length", run.mesh))
        prefill, row = (
            -(-n // unit) * unit for n in (longest, longest + self._own.max_new_tokens - 1)
        )
        return min(prefill, most), min(row, most)

    def complete(
        self, run: Run, prompts: Sequence[Prompt], count: int, temperature: float, first: int = 0
    ) -> list[Sample]:
        """Returns `count` samples of each. The seed and their numbers from `first` draw them."""
        frame, asked = Frame(run, language_task(run)), [prompt.row["prompt"] for prompt in prompts]
        options = Options(
            max_new_tokens=self._own.max_new_tokens,
            temperature=temperature,
            seed=self._config.train.seed,
        )
        jobs = []
        for number in range(len(prompts) * count):
            piece = Piece(NOTHING, prompts[number // count].ids, NOTHING)
            jobs.append(job := Job(frame, piece, options, (first + number) % 2**32))
            job.spell_after(frame, asked[number // count])
        prefill, capacity = self.lengths(run, prompts)
        engine = Engine(
            frame,
            len(jobs),
            capacity=capacity,
            stop_ids=turn_ends(frame, asked),
            records=True,
            prompt_length=prefill,
            copies=count,
        )
        return list(samples_of(engine.answer(jobs, refill=False)))

    def rewards(self, prompts: Sequence[Prompt], samples: Sequence[Sample]) -> np.ndarray:
        """Returns [prompts, count]. Only a cluster's leader scores, so a reward may be noisy."""
        count, found = len(samples) // len(prompts), []
        with cluster.together():
            if cluster.is_leader():
                found = [self._reward(prompts[n // count], s.text) for n, s in enumerate(samples)]
        return np.reshape(cluster.from_leader(found), (len(prompts), count))

    def _reward(self, prompt: Prompt, completion: str) -> float:
        name, reward = self._own.reward, register.reward[self._own.reward]
        where = f"for the completion {completion[:200]!r} of this row in {self._name}"
        where += f": {prompt.text[:2000]}"
        try:
            value = reward(self._config, completion, prompt.row)
        except Exception as error:  # A plug-in may raise anything.
            cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            raise UserError(f"the reward {name} failed ({cause}) {where}") from error
        is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
        if not (is_number and math.isfinite(value)):
            raise UserError(f"the reward {name} gave {value!r:.80}, not a finite number, {where}")
        return float(value)
