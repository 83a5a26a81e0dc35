"""The residual rules against plain loops from their papers."""

import jax
import numpy as np
import pytest
import scipy.special
from flax import nnx

from moe_transformer import Experiment
from moe_transformer.core.parameters import arrays, with_arrays
from moe_transformer.experiments.checker.building import random_weights
from moe_transformer.models import Stack
from tests.reference.vectors import whole

X = np.random.default_rng(0).standard_normal((2, 3, 8), "f")


def run(settings, blocks):
    """Returns a stack's output, its weights, and its blocks as functions of one token."""
    config = Experiment({"model.preprocess": "none", "ffn.hidden_size": 4} | settings)
    stack = Stack(config, 8, nnx.Rngs(0), f"ffn*{blocks}")
    w = random_weights(stack, seed=0)
    assert w.keys() == arrays(stack).keys()

    def block(i, x):
        gate, up = x @ w[f"ffn_{i}/w_gate"], x @ w[f"ffn_{i}/w_in"]
        return (gate * scipy.special.expit(gate) * up) @ w[f"ffn_{i}/w_out"]

    return jax.jit(lambda w: with_arrays(stack, w)(X, whole(X))[0])(w), w, block


def normed(v):
    return v / np.sqrt(np.mean(v**2) + 1e-6)


@pytest.mark.parametrize(("groups", "size"), [(8, 1), (2, 3)])
def test_attention_residuals_weigh_the_sums_of_earlier_blocks(groups, size):
    found, w, block = run({"model.residual": "attention", "attention_residual.groups": groups}, 5)

    def read(name, sums):
        return scipy.special.softmax([w[f"{name}/query"] @ normed(v) for v in sums]) @ sums

    for token in np.ndindex(2, 3):
        sums = [X[token].astype(float)]
        for i in range(5):
            y = block(i, read(f"ffn_{i}_residual", sums))
            sums.append(y + sums.pop() if i % size else y)
        np.testing.assert_allclose(found[token], read("stream", sums), 1e-4, 1e-5)


def test_hyper_connections_mix_their_streams_by_a_doubly_stochastic_matrix():
    found, w, block = run({"model.residual": "hyper", "hyper": {"streams": 3, "iterations": 99}}, 2)

    def logits(name, streams):
        scales = w[f"{name}/scales"].repeat([3, 3, 9][: len(w[f"{name}/scales"])])
        return normed(streams.ravel()) @ w[f"{name}/w_mix"] * scales + w[f"{name}/b_mix"]

    for token in np.ndindex(2, 3):
        streams = np.tile(X[token].astype(float), (3, 1))
        for i in range(2):
            reads, writes, mixes = np.split(logits(f"ffn_{i}_residual", streams), [3, 6])
            m = np.exp(mixes).reshape(3, 3)
            for _ in range(99):
                m /= m.sum(1, keepdims=True)
                m /= m.sum(0)
            np.testing.assert_allclose(m.sum(1), 1, 1e-5)
            y = block(i, scipy.special.expit(reads) @ streams)
            streams = m.T @ streams + np.outer(2 * scipy.special.expit(writes), y)
        wanted = scipy.special.expit(logits("stream", streams)) @ streams
        np.testing.assert_allclose(found[token], wanted, 1e-4, 1e-4)
