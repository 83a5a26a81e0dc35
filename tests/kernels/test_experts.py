from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec

from moe_transformer.core.errors import UserError
from moe_transformer.kernels import ACTIVATIONS, ClampedSwiGLU, expert_ffn
from tests.kernels.oracle import oracle, random_arrays, random_ids

T, K, E = 150, 2, 5


@partial(jax.jit, static_argnames=("backend", "activation"))
def forward(ids, arrays, backend="cpu", activation="silu"):
    return expert_ffn(expert_ids=ids, **arrays, backend=backend, activation=activation)


def with_gradients(function, arrays):
    y, vjp = jax.vjp(function, arrays)
    return y, vjp(jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype))[0]


@partial(jax.jit, static_argnames="backend")
def both_passes(ids, arrays, backend="cpu"):
    return with_gradients(partial(forward, ids, backend=backend), arrays)


def assert_close(got, want, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        atol = tolerance * np.abs(b).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=atol, equal_nan=False, strict=True)


def assert_matches_oracles(ids, arrays):
    for backend in ("cpu", "native", "static"):
        y, grads = both_passes(ids, arrays, backend)
        assert_close(y, oracle(ids, **arrays))
        assert_close((y, grads), both_passes(ids, arrays, "reference"))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("backend", ["reference", "cpu", "native", "static"])
def test_output_matches_numpy(backend, activation):
    ids, arrays = random_ids(20, K, E), random_arrays(20, K, E)
    want = oracle(ids, **arrays, activation=activation)
    assert_close(forward(ids, arrays, backend, activation), want)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**31))
def test_any_routing_matches_the_oracles(seed):
    assert_matches_oracles(random_ids(T, K, E, seed), random_arrays(T, K, E, seed=seed))


@pytest.mark.parametrize("expert", [-1, 0, E - 1])
def test_every_token_may_choose_the_same_expert(expert):
    assert_matches_oracles(np.full((T, K), expert, np.int32), random_arrays(T, K, E))


@pytest.mark.parametrize(("tokens", "k", "experts"), [(0, 2, 3), (1, 2, 8), (1, 1, 1), (9, 3, 4)])
def test_few_tokens(tokens, k, experts):
    ids = np.arange(tokens * k, dtype=np.int32).reshape(tokens, k) % experts
    assert_matches_oracles(ids, random_arrays(tokens, k, experts))


@pytest.mark.parametrize(("gated", "hidden"), [(False, (7,)), (False, (7, 4)), (True, (7, 4, 9))])
def test_plain_and_deep_experts(gated, hidden):
    arrays = random_arrays(30, K, E, hidden=hidden, gated=gated)
    assert_matches_oracles(random_ids(30, K, E), arrays)


def test_gradients_match_finite_differences_of_numpy():
    ids, arrays = random_ids(T, K, E), random_arrays(T, K, E)
    direction = random_arrays(T, K, E, seed=1)
    y, grads = both_passes(ids, arrays)
    dy = np.cos(np.arange(y.size)).reshape(y.shape)
    for name in ("x", "gates", "w_in", "w_gate", "w_out"):
        step = 1e-6 * direction[name].astype(np.float64)
        up, down = (oracle(ids, **{**arrays, name: arrays[name] + s}) for s in (step, -step))
        want = np.vdot(up - down, dy) / 2
        assert np.vdot(grads[name], step) == pytest.approx(want, rel=1e-3)


@pytest.mark.parametrize("backend", ["reference", "cpu", "native"])
@pytest.mark.parametrize("no_expert", [-1, -7, E, 2**31 - 1])
def test_nans_without_an_expert_reach_nothing(backend, no_expert):
    ids, arrays = random_ids(T, K, E), random_arrays(T, K, E)
    ids[[0, 70, T - 1]] = -1
    ids[ids == 2] = -1
    want = both_passes(ids, arrays, backend)
    unused, unused_rows = ids < 0, (ids < 0).all(1)
    ids = np.where(unused, np.int32(no_expert), ids)
    arrays = jax.tree.map(np.copy, arrays)
    arrays["gates"][unused] = arrays["x"][unused_rows] = np.nan
    y, grads = both_passes(ids, arrays, backend)
    assert_close((y, grads), want, tolerance=0)
    for zeros in (y[unused_rows], grads["x"][unused_rows], grads["gates"][unused]):
        assert not zeros.any()
    assert not grads["w_in"][2].any()


@pytest.mark.parametrize("in_bfloat16", [["x"], ["x", "gates", "w_in", "w_gate", "w_out"]])
def test_bfloat16_keeps_each_arguments_dtype(in_bfloat16):
    ids, arrays = random_ids(T, K, E), random_arrays(T, K, E)
    want = both_passes(ids, arrays, "reference")
    arrays |= {name: jnp.asarray(arrays[name], jnp.bfloat16) for name in in_bfloat16}
    y, grads = both_passes(ids, arrays)
    assert y.dtype == jnp.bfloat16
    assert jax.tree.map(lambda a: a.dtype, grads) == jax.tree.map(lambda a: a.dtype, arrays)
    assert_close((y, grads), want, tolerance=4e-2)


def test_works_checkpointed_in_a_scan_in_a_shard_map():
    ids, arrays = random_ids(12, K, E), random_arrays(12, K, E)
    mesh, whole = Mesh(np.array(jax.devices()[:1]), ("data",)), PartitionSpec()

    def model(backend, arrays):
        @jax.checkpoint
        def layer(x, _):
            return x + forward(ids, {**arrays, "x": x}, backend), None

        return jax.lax.scan(layer, arrays["x"], length=2)[0]

    mapped = jax.shard_map(
        partial(model, "cpu"), mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
    )
    run = jax.jit(with_gradients, static_argnums=0)
    assert_close(run(mapped, arrays), run(partial(model, "reference"), arrays))


def temporary_bytes(function, tokens, experts, dtype=np.float32):
    arrays = random_arrays(tokens, K, experts, width=64, hidden=(64,))
    arrays["x"] = jnp.asarray(arrays["x"], dtype)
    compiled = function.lower(random_ids(tokens, K, experts), arrays).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def test_temporaries_do_not_grow_with_the_experts():
    assert temporary_bytes(both_passes, 8192, 128) < 1.25 * temporary_bytes(both_passes, 8192, 8)


def test_a_forward_call_saves_no_pre_activations():
    assert temporary_bytes(forward, 8192, 128) < 8192 * K * 64 * 4


def test_one_token_copies_only_its_own_experts():
    one_expert = 3 * 64 * 64 * 4
    assert temporary_bytes(forward, 1, 128, jnp.bfloat16) < 2 * K * one_expert


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backend": "cpuu"}, "Did you mean cpu"),
        ({"activation": "gleu"}, "Did you mean gelu"),
        ({"x": np.zeros((1, 4, 6), np.float32)}, r"x has shape \(1, 4, 6\), but must be \[T, D\]"),
        ({"x": np.zeros((4, 6), np.float16)}, "x must be float32 or bfloat16, not float16"),
        ({"expert_ids": np.zeros((4, K), np.float32)}, "expert_ids must be integers"),
        ({"expert_ids": np.zeros((3, K), np.int32)}, "expert_ids has shape .*T=4"),
        ({"gates": np.zeros((4, 3), np.float32)}, "gates has shape .*K=2"),
        ({"w_in": np.zeros((E, 7, 10), np.float32)}, "w_in has shape .*D=6"),
        ({"w_in": np.zeros((0, 6, 10), np.float32)}, "no experts"),
        ({"w_gate": np.zeros((E, 6, 9), np.float32)}, "w_gate has shape .*F=10"),
        ({"w_hidden": [np.zeros((E, 9, 10), np.float32)]}, r"w_hidden\[0\] has shape .*F=10"),
        ({"w_out": np.zeros((E + 1, 10, 6), np.float32)}, "w_out has shape .*E=5"),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises(UserError, match=message):
        expert_ffn(**{"expert_ids": random_ids(4, K, E), **random_arrays(4, K, E), **change})


@pytest.mark.parametrize("backend", ["cpu", "native", "static", "direct"])
def test_biases_and_the_clamped_swiglu(backend):
    ids, rng = random_ids(40, K, E), np.random.default_rng(1)
    sizes = {"b_in": 10, "b_gate": 10, "b_out": 6}
    a = random_arrays(40, K, E) | {n: rng.standard_normal((E, s), "f") for n, s in sizes.items()}
    wanted = np.zeros(a["x"].shape)
    for (t, k), e in np.ndenumerate(ids):
        gate, up = (a["x"][t] @ a[f"w_{name}"][e] + a[f"b_{name}"][e] for name in ("gate", "in"))
        hidden = gate.clip(max=1) / (1 + np.exp(-1.5 * gate.clip(max=1))) * (up.clip(-1, 1) + 1)
        wanted[t] += (e >= 0) * a["gates"][t, k] * (hidden @ a["w_out"][e] + a["b_out"][e])
    on = partial(forward, ids, activation=ClampedSwiGLU(1, 1.5))
    found, reference = (with_gradients(partial(on, backend=b), a) for b in (backend, "reference"))
    assert_close(found[0], wanted)
    assert_close(found, reference)


@pytest.mark.parametrize("backend", ["tpu", "gpu"])
def test_a_pallas_back_end_clamps_and_has_biases(backend):
    if backend == "gpu" and jax.__version_info__ < (0, 11):
        pytest.skip("it needs JAX 0.11")
    ids, arrays = random_ids(9, K, 2), random_arrays(9, K, 2)

    def on(backend, arrays):
        units = ClampedSwiGLU(1)
        return expert_ffn(
            expert_ids=ids, **arrays, backend=backend, activation=units, interpret=True
        )

    rng = np.random.default_rng(1)
    arrays |= {name: rng.standard_normal((2, 10), "f") for name in ("b_in", "b_gate")}
    assert_close(*(with_gradients(partial(on, b), arrays) for b in (backend, "reference")), 1e-4)
