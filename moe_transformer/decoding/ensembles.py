"""Several runs that answer as one."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.core.errors import UserError
from moe_transformer.core.tasks import Image, Task
from moe_transformer.data.tokenizers.tokenizer import identity
from moe_transformer.layers import State, Stats
from moe_transformer.models import Batch, Model
from moe_transformer.runs import Run
from moe_transformer.runs.run import as_run


def ensemble(runs: Sequence[Run | str | Path]) -> Run:
    """A run for `generate`, `score` and `evaluate` whose probabilities are the mean of theirs.

    Their models may differ. It has the first one's directory, step and data.
    """
    if not runs:
        raise UserError("an ensemble needs at least one run.")
    first, *others = loaded = [*map(as_run, runs)]
    wanted = _shared(first)
    for run in others:
        for what, value in _shared(run).items():
            if value != wanted[what]:
                raise UserError(
                    f"{first.directory} and {run.directory} differ in {what}, "
                    "which the runs of an ensemble must share."
                )
    return (
        dataclasses.replace(first, model=_Ensemble([r.model for r in loaded])) if others else first
    )


def _shared(run: Run) -> dict[str, Any]:
    model, config = run.model, run.config
    images = (task for task in model.tasks if isinstance(task.targets, Image))
    return {
        "their tokenizers": identity(run.tokenizer),
        "their tasks": model.tasks,
        "how they read an input": model.wiring(config),
        "the order of an image": [model.pixel_order(config, task).tolist() for task in images],
        "train.seq_len": config.train.seq_len,
        "--mesh": run.mesh,
    }


class _Ensemble(Model):
    """Its hidden vector is those of its members, side by side."""

    def __init__(self, members: Sequence[Model]) -> None:
        self.members = nnx.List(members)
        self.config, self.tasks, self.causal = (
            members[0].config,
            members[0].tasks,
            members[0].causal,
        )

    def __call__(
        self, batch: Batch, state: State = None, *, key: Array | None = None
    ) -> tuple[Array, State, Stats]:
        calls = zip(self.members, state or itertools.repeat(None), strict=False)
        outputs, states, _ = zip(*(member(batch, own) for member, own in calls), strict=True)
        return jnp.concatenate(outputs, -1), state and list(states), Stats()

    def logits(self, x_BxLxD: Array, task: Task | None = None) -> Array:
        ends = np.cumsum([member.config.hidden_size for member in self.members])
        each = [
            jax.nn.log_softmax(member.logits(x.astype(member.config.dtype), task))
            for member, x in zip(self.members, jnp.split(x_BxLxD, ends[:-1], -1), strict=True)
        ]
        return jax.nn.logsumexp(jnp.stack(each), 0) - math.log(len(each))

    def init_state(self, batch: Batch, max_length: int) -> State:
        return [member.init_state(batch, max_length) for member in self.members]
