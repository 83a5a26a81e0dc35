"""Small configs and inputs that many tests share."""

import jax
import numpy as np

import moe_transformer as moe

TINY = {
    "model.layers": "global,moe",
    "model.hidden_size": 16,
    "model.dropout": 0.1,
    "attention.num_heads": 2,
    "ffn.hidden_size": 16,
    "moe.num_experts": 4,
    "moe.hidden_sizes": 16,
    "moe.router": "noisy_top_k",
    "train.steps": 60,
    "train.batch_size": 8,
    "train.seq_len": 16,
    "train.learning_rate": 0.01,
    "train.log_every": 1,
    "train.checkpoint_every": 20,
}


def tiny(settings=None):
    return moe.hparams("attention_lm_moe_debug").override(TINY | (settings or {}))


def pack(*rows, length):
    """A batch in which each row is a list of documents, and a document a list of token ids."""
    batch = {
        k: np.zeros((len(rows), length), np.int32) for k in ("tokens", "positions", "segments")
    }
    for b, documents in enumerate(rows):
        start = 0
        for segment, document in enumerate(documents, 1):
            place = b, slice(start, start + len(document))
            batch["tokens"][place], batch["segments"][place] = document, segment
            batch["positions"][place] = np.arange(len(document))
            start += len(document)
    weights = (batch["segments"] > 0).astype(np.float32)
    return batch | {"targets": (3 * batch["tokens"] + 1) % 11, "weights": weights}


def gradients(trainer, batch, done=0):
    """A new model's gradients and statistics."""
    arguments = trainer.init(), trainer.shard_batch(batch), trainer.hyper(done)
    with jax.set_mesh(trainer.mesh):
        grads, _, stats = jax.jit(trainer.pure.gradients)(*arguments)
    return jax.device_get((grads, stats))


def by_layer(trainer, state):
    """A copy on the host, with an array for each layer's path."""
    return trainer.paths.unstack(jax.tree.map(np.array, state), list)


def curve(run_dir):
    """The metrics that do not depend on the clock."""
    from moe_transformer.runs import read_metrics

    return [row | {"tokens_per_second": None, "seconds": None} for row in read_metrics(run_dir)]
