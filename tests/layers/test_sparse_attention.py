"""`mla.index_top_k`. tests/interop holds its outputs to transformers'."""

import jax
import numpy as np
import scipy.special
from flax import nnx

from moe_transformer import Experiment, register
from moe_transformer.core.parameters import arrays, with_arrays
from tests.reference.vectors import close, whole

X = np.random.default_rng(0).standard_normal((1, 12, 16), "f")
SMALL = {"attention": {"num_heads": 2, "rotary": False}, "mla": {"kv_rank": 6, "rotary_size": 4}}


def mla(**settings):
    return register.layer["mla"](Experiment(SMALL).override({"mla": settings}), 16, nnx.Rngs(0))


def test_with_a_budget_of_all_the_keys_it_is_dense():
    sparse, dense = mla(index_top_k=12), mla()
    dense = with_arrays(dense, {path: arrays(sparse)[path] for path in arrays(dense)})
    close(sparse(X, whole(X))[0], dense(X, whole(X))[0])


def test_the_indexers_loss_is_its_divergence_from_the_attention_on_the_keys_that_it_chose():
    layer = mla(index_top_k=4, index_heads=16, index_size=5, index_loss=0.5)
    stats, w = layer(X, whole(X, trace="attention"))[2], jax.device_get(arrays(layer.indexer))
    keys = X[0] @ w["w_k"]
    keys = (keys - keys.mean(1, keepdims=True)) / np.sqrt(keys.var(1, keepdims=True) + 1e-6)
    divergences = []
    for t, x in enumerate(X[0]):
        products = (x @ w["w_q"]).reshape(16, 5) @ keys[: t + 1].T
        scores = x @ w["w_heads"] @ products.clip(0) / (16 * 5) ** 0.5
        p, chosen = np.asarray(stats.traces["attention"][0, t]).mean(0), np.argsort(-scores)[:4]
        assert set(np.flatnonzero(p)) == set(chosen)
        divergences.append(
            p[chosen] @ (np.log(p[chosen]) - scipy.special.log_softmax(scores[chosen]))
        )
    close(stats.losses["index"], 0.5 * np.mean(divergences))


def test_that_loss_trains_the_indexer_alone_and_no_other_does():
    def trained_by(loss):
        grads = jax.jit(jax.grad(lambda layer: loss(*layer(X, whole(X)))))(layer)
        return {path for path, grad in arrays(grads).items() if grad.any()}

    layer = mla(index_top_k=4, q_rank=5)
    own = {path for path in arrays(layer) if path.startswith("indexer/")}
    assert trained_by(lambda y, _, stats: stats.losses["index"]) == own
    assert trained_by(lambda y, _, stats: (y**2).sum()) == arrays(layer).keys() - own
