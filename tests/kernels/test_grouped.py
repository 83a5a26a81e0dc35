from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_transformer.core.weights import FORMATS, Slice, Weight
from moe_transformer.kernels import ACTIVATIONS, expert_ffn, few_rows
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


@pytest.mark.parametrize(
    ("backend", "tokens"), [("static", 40), ("direct", 1), ("direct", 40), ("gpu", 40)]
)
@pytest.mark.parametrize("form", ["float32", "int8"])
def test_adapters_and_packed_matrices_are_the_native_kernels(backend, tokens, form, monkeypatch):
    if backend == "gpu" and jax.__version_info__ < (0, 11):
        pytest.skip("it needs JAX 0.11")
    if backend == "gpu":  # Its interpreter cannot run under that.
        monkeypatch.setattr(jax, "checkpoint", lambda f, policy: f)
    ids, arrays = random_ids(tokens, 2, 3, 1), random_arrays(tokens, 2, 3, 32, (32,))
    ids[:, 1] = np.where(ids[:, 1] == ids[:, 0], -1, ids[:, 1])  # Joined, they round otherwise.
    stored = {name: FORMATS[form].pack(arrays.pop(name)) for name in ("w_in", "w_gate", "w_out")}
    arrays |= {"a": np.random.default_rng(0).standard_normal((3, 32, 2), "f") / 8}

    def on(backend, a):
        w = {name: Weight(m, (a["a"], a["a"].mT), form) for name, m in stored.items()}
        return expert_ffn(a["x"], ids, a["gates"], **w, backend=backend, interpret=True)

    found, expected = (
        jax.jit(partial(with_gradients, partial(on, name)))(arrays) for name in (backend, "native")
    )
    assert_close(found, expected, 1e-4 if form == "float32" else 2e-2)


@pytest.mark.parametrize("tokens", [2, 9])
def test_a_few_tokens_read_their_layer_in_a_stack_and_spread_no_nan(tokens):
    ids, arrays = np.resize(np.int32([0, 3, -1, 4]), (tokens, 2)), random_arrays(tokens, 2, 4)
    arrays["x"][1] = arrays["gates"][1] = np.nan
    ids[1] = -1, 4
    stacks = {
        name: Weight(Slice(jnp.stack([np.nan * arrays[name], arrays[name]]), 1))
        for name in ("w_in", "w_gate", "w_out")
    }
    found = expert_ffn(expert_ids=ids, **arrays | stacks, backend="direct")
    assert_close(found, expert_ffn(expert_ids=ids, **arrays, backend="reference"))
    assert np.isfinite(found).all()


@pytest.mark.parametrize("rows", [1, 5])
def test_a_matmul_of_few_rows_rounds_wide_weights_as_a_cast_would(rows):
    rng = np.random.default_rng(0)
    a, w = jnp.bfloat16(rng.standard_normal((rows, 64))), rng.standard_normal((64, 8), "f")
    expected = np.float32(a) @ np.float32(jnp.bfloat16(w))
    np.testing.assert_allclose(few_rows.matmul(a, jnp.asarray(w)), expected, atol=1e-5)
