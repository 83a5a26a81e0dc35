"""Scores a model on every token of a split, once."""

import logging
import math
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from moe_transformer import cluster, sharding
from moe_transformer.data import Dataset
from moe_transformer.errors import TrainingError
from moe_transformer.models import Batch, Model
from moe_transformer.registry import register
from moe_transformer.runs import Run
from moe_transformer.runs.record import read_record, stored_data
from moe_transformer.training.losses import token_losses
from moe_transformer.training.settings import TrainConfig

_log = logging.getLogger(__name__)


def evaluate(
    run: Run,
    split: str = "validation",
    *,
    problem: str | None = None,
    data: str | Path | None = None,
) -> dict[str, float]:
    """`loss` (nats per token), `bits_per_byte`, `accuracy` and the number of `tokens`.

    By default on the run's own problem and data.
    """
    record = read_record(run.directory)
    is_own = data is None and problem in (None, record.problem)
    path = stored_data(record) if is_own else Path(data) if data else None
    with cluster.together():
        dataset = register.problem[problem or record.problem](run.config, path).prepare(
            run.tokenizer
        )
        batches = eval_batches(dataset, split, run.config[TrainConfig], run.mesh)
        fingerprint = dataset.fingerprint().get(split)
    cluster.require_same({"--split": split, "--problem": problem, "the data": fingerprint})
    if is_own and fingerprint != record.fingerprint.get(split):
        _log.warning("the %s split has changed since this run was trained.", split)
    return score(run.model, batches, run.mesh, dataset.num_bytes(split))


def eval_batches(dataset: Dataset, split: str, train: TrainConfig, mesh: Mesh) -> Iterable[Batch]:
    """As large as a micro-batch, which is known to fit, and rounded up to divide over the mesh."""
    pieces = sharding.shards("batch", mesh)
    rows = math.ceil(train.batch_size / train.accumulate / pieces) * pieces
    return dataset.eval_batches(split, rows, train.seq_len)


def score(model: Model, batches: Iterable[Batch], mesh: Mesh, num_bytes: int) -> dict[str, float]:
    totals = np.zeros(3)  # float64: a float32 sum stops counting at 2**24.
    with jax.set_mesh(mesh):
        for batch in batches:
            totals += jax.device_get(batch_totals(model, batch))
    nats, correct, tokens = totals.tolist()
    if not math.isfinite(nats):
        raise TrainingError(f"the evaluation loss is {nats}.")
    return {
        "loss": nats / max(tokens, 1),
        "bits_per_byte": nats / math.log(2) / max(num_bytes, 1),
        "accuracy": correct / max(tokens, 1),
        "tokens": round(tokens),
    }


@jax.jit
def batch_totals(model: Model, batch: Batch) -> tuple[Array, Array, Array]:
    """The summed loss, the right guesses, and the targets."""
    logits_BxLxV = model.logits(model(batch)[0])
    nats_BxL, _ = token_losses(logits_BxLxV, batch["targets"])
    correct_BxL = logits_BxLxV.argmax(-1) == batch["targets"]
    weights_BxL = batch["weights"]
    return (weights_BxL * nats_BxL).sum(), (weights_BxL * correct_BxL).sum(), weights_BxL.sum()
