"""The native kernels against plain formulas, and under JAX's transformations."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec

from moe_transformer import UserError
from moe_transformer.core import sharding
from moe_transformer.kernels import ACTIVATIONS, expert_ffn, rows
from moe_transformer.kernels.attention import Scoring, Span, span_attention
from moe_transformer.kernels.attention.spans import fastest_span_attention
from moe_transformer.kernels.linear import project
from moe_transformer.kernels.native import ffi
from tests.kernels import native_cases as cases
from tests.kernels.native_cases import BF16, CASES, F32, both_passes
from tests.kernels.oracle import random_arrays, random_ids
from tests.kernels.test_experts import assert_close

SMALL = {
    "experts": cases.experts(np.array([[0, 2], [2, 1], [1, 0]]), 3, 4, (5,)),
    "attention": cases.attention(*cases.random_spans(1, 3, 4), sizes=(2, 2)),
    "projection": cases.projection((3, 4), 5),
}


def native_calls(f, *arrays, platform="cpu"):
    lowered = jax.jit(f).trace(*arrays).lower(lowering_platforms=(platform,))
    return lowered.as_text().count(f"@{ffi.TARGET}")


def assert_matches(case):
    arrays = case.arrays()
    got, want = (jax.jit(partial(both_passes, f))(arrays) for f in case[:2])
    assert jax.tree.map(lambda a: a.dtype, got) == jax.tree.map(lambda a: a.dtype, want)
    assert_close(got, want, 2e-2 if any(a.dtype == BF16 for a in arrays) else 2e-5)


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients(name):
    with jax.checking_leaks():
        assert native_calls(partial(both_passes, CASES[name].native), CASES[name].arrays())
    assert_matches(CASES[name])


@settings(max_examples=12)
@given(
    sizes=st.tuples(st.integers(1, 500), st.integers(1, 4), st.integers(1, 9)),
    width=st.integers(1, 140),
    hidden=st.lists(st.integers(1, 140), min_size=1, max_size=2),
    gated=st.booleans(),
    activation=st.sampled_from(["gelu", "gelu_tanh", "silu", "relu2"]),  # ReLU's slope jumps.
    dtypes=st.sampled_from([(F32, F32), (F32, F32), (BF16, F32), (BF16, BF16)]),
    seed=st.integers(0, 999),
)
def test_experts_of_any_shape(sizes, width, hidden, gated, activation, dtypes, seed):
    ids = random_ids(*sizes, seed)
    assert_matches(cases.experts(ids, sizes[2], width, hidden, gated, activation, dtypes, seed))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_and_its_slope_far_from_zero(activation):
    x = np.array([-1e4, -200, -30, *np.linspace(-8, 8, 101), 30, 200, 1e4, np.nan], F32)[:, None]
    ones, w = np.ones_like(x), np.ones((1, 1, 1), F32)

    def native(x):
        return expert_ffn(x, 0 * ones.astype(int), ones, w, w, activation=activation)

    got, want = (jax.tree.leaves(both_passes(f, [x])) for f in (native, ACTIVATIONS[activation]))
    np.testing.assert_allclose(got[0], want[0], 1e-5, 1e-6)
    np.testing.assert_allclose(got[1][:-1], want[1][:-1], 1e-5, 1e-5)


def test_rows_with_ties_infinities_and_nans_act_as_in_jax():
    values = np.array([-np.inf, -np.inf, -1e30, -1, 0, 0, 1, 1, 300, np.inf, np.nan], F32)
    rng = np.random.default_rng(0)
    z = np.stack([rng.choice(values[:n], 19) for n in range(1, 12) for _ in range(4)])
    np.testing.assert_array_equal(rows.top_k(z, 19)[1], jax.lax.top_k(z, 19)[1])
    np.testing.assert_allclose(rows.logsumexp(z), jax.nn.logsumexp(z, -1), 1e-6)
    finite = ~np.isposinf(z).any(1)
    np.testing.assert_allclose(rows.softmax(z[finite]), jax.nn.softmax(z[finite]), 1e-5, 1e-30)
    assert np.isnan(rows.softmax(z[~finite])).all()


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_rows_bits_do_not_depend_on_its_companions(dtype):
    """So decoding alone, in a batch and in a prefill all agree."""
    ids, arrays = random_ids(300, 2, 3), random_arrays(300, 2, 3, 300, (70,))
    x, gates = arrays.pop("x").astype(dtype), arrays.pop("gates")

    def first(n):
        return expert_ffn(x[:n], ids[:n], gates[:n], **arrays), project(x[:n], arrays["w_in"][0])

    for n in (1, 5, 40):
        for few, all_rows in zip(first(n), first(300), strict=True):
            np.testing.assert_array_equal(few, all_rows[:n])


def test_calls_at_once_give_the_bits_of_one_alone():
    chosen = [CASES[name] for name in ("a hot expert", "packed documents", "a projection")]
    runs = [partial(jax.jit(partial(both_passes, c.native)), c.arrays()) for c in chosen]
    alone = [jax.device_get(run()) for run in runs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda run: jax.device_get(run()), runs * 8))
    assert_close(together, alone * 8, tolerance=0)


def test_experts_checkpointed_in_a_scan_on_eight_devices():
    ids, arrays = random_ids(64, 2, 5), random_arrays(64, 2, 5)
    x, gates = arrays.pop("x"), arrays.pop("gates")

    def layers(backend, x, ids, gates, weights):
        @jax.checkpoint
        def layer(x, _):
            return x + expert_ffn(x, ids, gates, **weights, backend=backend), None

        return jax.lax.scan(layer, x, length=2)[0]

    tokens = PartitionSpec("data")
    specs = {"in_specs": (tokens, tokens, tokens, PartitionSpec()), "out_specs": tokens}
    mesh = sharding.make_mesh("data=8")
    mapped = jax.shard_map(partial(layers, "native"), mesh=mesh, **specs, check_vma=False)

    def results(f):
        return jax.jit(partial(both_passes, lambda x, *rest: f(x, ids, *rest)))([x, gates, arrays])

    assert_close(results(mapped), results(partial(layers, "reference")))


def test_attention_divides_rows_and_heads_among_devices():
    case = cases.attention(*cases.random_spans(4, 9, 11))
    with jax.set_mesh(sharding.make_mesh("data=4,tensor=2")):
        assert native_calls(case.native, *case.arrays())
        assert_matches(case)


def test_a_users_own_shard_map_may_project():
    x, w = cases.normal((8, 4), (4, 5))()
    specs = {
        "in_specs": (PartitionSpec("data"), PartitionSpec()),
        "out_specs": PartitionSpec("data"),
    }
    mapped = jax.shard_map(project, mesh=sharding.make_mesh("data=1"), **specs)
    assert_close(both_passes(mapped, [x, w]), both_passes(jnp.matmul, [x, w]))


def test_experts_never_lose_the_sum_over_devices_that_shard_map_infers():
    ids, arrays = random_ids(8, 2, 3), random_arrays(8, 2, 3)
    tokens = arrays.pop("x"), ids, arrays.pop("gates")
    cut = PartitionSpec("data")
    specs = {"in_specs": (PartitionSpec(), cut), "out_specs": cut}

    def run(weights, tokens):
        return expert_ffn(*tokens, **weights, backend="native")

    mapped = jax.shard_map(run, mesh=sharding.make_mesh("data=2"), **specs)
    with pytest.raises(TypeError, match="varying"):  # As the portable loop does.
        both_passes(lambda weights: mapped(weights, tokens), [arrays])


@pytest.mark.parametrize(
    ("k", "v"), [((1, 6, 2, 8), (1, 6, 2, 8)), ((3, 6, 2, 8), (3, 6, 1, 8))], ids=["rows", "heads"]
)
def test_keys_and_values_may_broadcast(k, v):
    arrays, zeros = cases.normal((3, 4, 2, 8), k, v)(), np.zeros((3, 4), int)
    rest = {"span": Span(zeros, zeros + 6, zeros), "scoring": Scoring(), "key": None, "dense": True}
    pair = (partial(f, **rest) for f in (fastest_span_attention, span_attention))
    assert_close(*(jax.jit(partial(both_passes, f))(arrays) for f in pair))


def test_a_projection_has_a_transpose():
    x, w, dy = cases.normal((3, 4), (4, 5), (3, 5))()
    assert_close(jax.linear_transpose(lambda x: project(x, w), x)(dy), [dy @ w.T])


@pytest.mark.parametrize("name", SMALL)
def test_an_exported_program_needs_no_library(name):
    f, arrays = jax.jit(SMALL[name].native), SMALL[name].arrays()
    exported = jax.export.export(f)(*arrays)
    assert ffi.TARGET not in exported.mlir_module()
    assert_close(exported.call(*arrays), f(*arrays))


def _twice(x):
    return jnp.stack([x, 2 * x])


TRANSFORMS = {
    "jvp": lambda f: lambda x: jax.jvp(f, [x], [jnp.cos(x)]),
    "vmap of grad": lambda f: lambda x: jax.vmap(jax.grad(f))(_twice(x)),
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(_twice(x)).sum()),
    "hessian-vector product": lambda f: lambda x: jax.jvp(jax.grad(f), [x], [jnp.cos(x)]),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", SMALL)
def test_other_transformations_fall_back_on_the_plain_function(name, transform):
    first, *rest = SMALL[name].arrays()

    def result(f):
        scalar = TRANSFORMS[transform](lambda x: jnp.sin(jax.tree.leaves(f(x, *rest))[0]).sum())
        return jax.jit(scalar)(first)

    assert_close(*map(result, SMALL[name][:2]))


def test_a_gradient_penalty_has_a_gradient():
    def penalty(f, x, w):
        return (jax.grad(lambda x: jnp.sin(f(x, w)).sum())(x) ** 2).sum()

    arrays = cases.normal((3, 4), (4, 5))()
    assert_close(*(jax.grad(partial(penalty, f), (0, 1))(*arrays) for f in (project, jnp.matmul)))


@pytest.mark.parametrize("name", SMALL)
def test_lowering_for_another_platform_has_no_native_call(name):
    f, arrays = partial(both_passes, SMALL[name].native), SMALL[name].arrays()
    assert native_calls(f, arrays) >= 2
    assert native_calls(f, arrays, platform="tpu") == 0


def test_a_users_own_activation_takes_the_portable_path(monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "sin", jnp.sin)
    ids, arrays = random_ids(9, 2, 3), random_arrays(9, 2, 3)
    run = partial(expert_ffn, expert_ids=ids, **arrays, activation="sin")
    assert_close(run(), run(backend="reference"))
    with pytest.raises(UserError, match="only the built-in activations"):
        run(backend="native")


def test_decoding_copies_no_weights():
    arrays = random_arrays(1, 2, 8, 128, (128,))
    arrays["x"] = arrays["x"].astype(BF16)
    compiled = jax.jit(expert_ffn).lower(expert_ids=random_ids(1, 2, 8), **arrays).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 128 * 128
