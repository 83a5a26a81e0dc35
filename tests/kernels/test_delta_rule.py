import functools

import jax
import numpy as np
import pytest

from moe_transformer.kernels.delta_rule import chunked_delta_rule


@pytest.mark.parametrize(("chunk", "decays"), [(1, 1), (5, 1), (64, 1), (5, 4)])
def test_the_chunks_give_the_recurrence(chunk, decays):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, 23, 3, size), "f") for size in (4, 4, 6))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    (beta, starts), log_decay = rng.random((2, 2, 23, 3), "f"), rng.random((2, 23, 3, decays), "f")
    log_decay, starts, first = -3 * log_decay**4, starts < 0.1, rng.random((2, 4, 3, 6), "f")
    state, wanted = first.swapaxes(1, 2).astype(float), np.zeros(v.shape)
    for t in range(23):
        state = state * (np.exp(log_decay[:, t]) * ~starts[:, t, :, None])[..., None]
        error = v[:, t] - np.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + np.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        wanted[:, t] = np.einsum("bhk,bhkv->bhv", q[:, t], state)
    rule = jax.jit(functools.partial(chunked_delta_rule, chunk=chunk))
    controls = np.concatenate([beta[..., None], log_decay, starts[..., None]], -1)
    found, last = rule(q, k, v, controls, first)
    np.testing.assert_allclose(found, wanted, atol=2e-5)
    np.testing.assert_allclose(last.swapaxes(1, 2), state, atol=2e-5)
