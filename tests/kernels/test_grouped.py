import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_transformer.kernels import ACTIVATIONS
from moe_transformer.kernels.moe import static
from moe_transformer.kernels.moe.grouped import ragged_ffn
from moe_transformer.kernels.moe.reference import ExpertWeights
from tests.accelerators import LAYERS, traced_layer
from tests.kernels.oracle import random_arrays, random_ids
from tests.kernels.test_experts import assert_close, both_passes, with_gradients
from tests.programs import matmul_flops


def leaves_garbage(a, w, sizes):
    """As a library's kernel may, in the rows after the last group."""
    is_used = jnp.arange(len(a))[:, None] < sizes.sum()
    return jnp.where(is_used, jax.lax.ragged_dot(jnp.where(is_used, a, 0), w, sizes), jnp.nan)


@pytest.mark.parametrize("ffn", ["ragged", "static in several steps"])
def test_any_routing_matches_the_reference(ffn, monkeypatch):
    monkeypatch.setattr(static, "STEP_WEIGHTS", 3 * 6 * 7)  # Three tiles, and then a remainder.
    run = (
        static.static_ffn.__wrapped__
        if ffn != "ragged"
        else lambda *a: ragged_ffn(leaves_garbage, *a)
    )

    @jax.jit
    def ours(ids, arrays):
        def f(a):
            w = ExpertWeights(a["w_in"], a["w_gate"], (), a["w_out"])
            return run(a["x"], ids, a["gates"], w, ACTIVATIONS["silu"], False)

        return with_gradients(f, arrays)

    for seed in range(8):
        ids, arrays = random_ids(150, 2, 5, seed), random_arrays(150, 2, 5, 6, (7,), seed=seed)
        ids = np.full_like(ids, 4) if seed == 0 else ids
        assert_close(ours(ids, arrays), both_passes(ids, arrays, "reference"))


@pytest.mark.parametrize("name", LAYERS)
def test_static_shapes_cost_at_most_30_percent_more_flops(name):
    t, d, f, _, k = LAYERS[name]
    assert 1 <= matmul_flops(traced_layer(name, "static").jaxpr.jaxpr) / (18 * t * k * d * f) <= 1.3
