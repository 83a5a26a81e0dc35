"""Direct preference optimisation (Rafailov et al., 2023)."""

import itertools
import logging
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jax import Array

from moe_transformer.core.batch import Batch
from moe_transformer.core.config import Affects, Section
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import Arrays
from moe_transformer.core.progress import progress
from moe_transformer.core.registry import register
from moe_transformer.data import Dataset
from moe_transformer.distributed import cluster
from moe_transformer.evaluation.scores import Limits
from moe_transformer.layers import Stats
from moe_transformer.models import Model
from moe_transformer.runs import Run
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.runs.record import read_record
from moe_transformer.training.post_training.policy import target_log_probs, token_log_probs
from moe_transformer.training.post_training.reference import PolicyObjective, at_start, read_start

_log = logging.getLogger(__name__)


@register.section("dpo")
class DPOConfig(Section):
    affects_by_default = Affects.NEXT_STEPS

    beta: pydantic.PositiveFloat = 0.1
    """Multiplies the log-ratios to the reference. A larger one keeps the model closer to that."""


@register.objective("dpo")
class DPO(PolicyObjective):
    """Prefers each pair's chosen completion to its rejected one, more than step 0 did.

    In a row, each odd segment is a chosen sequence, and the next is its rejected one.
    """

    sections = (DPOConfig,)
    data, problem = "dpo", "preference"
    metrics = "margin", "accuracy", "chosen_reward", "rejected_reward"

    def size(self, batch: Batch) -> Array:
        return _is_pair(batch).sum()

    def __call__(self, model: Model, batch: Batch, key: Array) -> tuple[Array, Stats]:
        sums, stats = _sums(model, self.given, batch, self.config[DPOConfig].beta)
        pairs = sums.pop("pairs").clip(1)
        means = {name: total / pairs for name, total in sums.items()}
        return means.pop("loss"), stats | Stats(means=means)

    def scores(self, run: Run, part: Dataset, split: str, limits: Limits) -> dict[str, float]:
        start, totals = self.given, dict[str, float]()
        if start is None and _has_reference(run):
            start = read_start(run.directory, run.config, run.model, run.mesh)
        elif start is None:
            _log.info("%s has no reference, so its own log-probabilities count.", run.directory)
        with cluster.together():
            batches = part.eval_batches(split, limits.rows, run.config.train.seq_len)
        for batch in progress("evaluating", "batches", itertools.islice(batches, limits.batches)):
            if limits.stops():
                return {"loss": math.nan}
            batch |= {"task": part.tasks[0]}
            sums = jax.device_get(_totals(run.model, start, batch, self.config[DPOConfig].beta))
            totals = {name: totals.get(name, 0) + float(value) for name, value in sums.items()}
        if not (pairs := round(totals.pop("pairs", 0))):
            raise UserError(f"no pair in the {split} split of {part.name} fits train.seq_len.")
        scores = {name: totals[name] / pairs for name in ("loss", *totals)} | {"pairs": pairs}
        return scores | ({} if limits.batches else {"overlong": len(part.source(split)) - pairs})


def _has_reference(run: Run) -> bool:
    """Whether it was trained on preferences against its step 0. A quantised copy, say, was not."""
    record, saved = read_record(run.directory), saved_steps(run.directory)
    kind = register.objective[record.config["train"]["objective"]]
    is_stage = list(record.origin)[-1:] == ["staged"]
    return getattr(kind, "data", None) == DPO.data and 0 in saved and (is_stage or any(saved))


def _sums(model: Model, start: Arrays | None, batch: Batch, beta: Any) -> tuple[Any, Stats]:
    """Over the pairs. With no `start`, a sequence's reward is by its log-probability alone."""
    x_BxLxD, _, stats = model(batch)
    ratios_BxL = target_log_probs(model, x_BxLxD, batch)
    if start is not None:
        ratios_BxL -= token_log_probs(at_start(model, start), batch)
    chosen_BxP, rejected_BxP = _by_pair(beta * ratios_BxL, batch)
    margins_BxP, is_pair_BxP = chosen_BxP - rejected_BxP, _is_pair(batch)
    each = {
        "loss": -jax.nn.log_sigmoid(margins_BxP),
        "margin": margins_BxP,
        "accuracy": margins_BxP > 0,
        "chosen_reward": chosen_BxP,
        "rejected_reward": rejected_BxP,
        "pairs": is_pair_BxP,
    }
    return {name: a.sum(where=is_pair_BxP, dtype=np.float32) for name, a in each.items()}, stats


@jax.jit
def _totals(model: Model, start: Arrays | None, batch: Batch, beta: float) -> Any:
    return _sums(model, start, batch, beta)[0]


def _by_pair(values_BxL: Array, batch: Batch) -> tuple[Array, Array]:
    """[B, P] each: the sums over the chosen and the rejected sequences. Most pairs are empty."""
    count = 2 * math.ceil(values_BxL.shape[1] / 2) + 1
    sums_BxS = jax.vmap(lambda a, ids: jax.ops.segment_sum(a, ids, count))(
        values_BxL, batch["segments"]
    )
    return sums_BxS[:, 1::2], sums_BxS[:, 2::2]


def _is_pair(batch: Batch) -> Array:
    return _by_pair(jnp.asarray(batch["weights"]), batch)[0] > 0
