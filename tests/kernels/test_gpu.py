from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec

from moe_transformer.core.sharding import Device
from moe_transformer.kernels import ACTIVATIONS
from moe_transformer.kernels.moe.gpu import gpu_ffn, unsupported_reason
from moe_transformer.kernels.moe.gpu.dispatch import TILE, plan_tiles
from moe_transformer.kernels.moe.gpu.rewrite import call_rewritten
from moe_transformer.kernels.moe.layout import to_tiles, to_tokens
from moe_transformer.kernels.moe.reference import ExpertWeights, Options, Shapes, reference_ffn
from tests.kernels.oracle import random_arrays, random_ids

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < (0, 11), reason="the Hopper back end needs JAX 0.11 or later"
)

T, K, E = 100, 2, 3
TOLERANCES = {"float32": 2e-5, "bfloat16": 2e-2}


@pytest.fixture(autouse=True)
def no_races(capsys):
    """JAX 0.12 raises on a race, but 0.11 only prints it."""
    yield
    assert "RACE DETECTED" not in capsys.readouterr().out


def inputs(tokens=T, experts=E, width=24, hidden=40, gated=True, dtype="bfloat16", seed=0):
    a = random_arrays(tokens, K, experts, width, (hidden,), gated, seed)
    return (
        a["x"].astype(jnp.dtype(dtype)),
        a["gates"],
        ExpertWeights(a["w_in"], a["w_gate"], (), a["w_out"]),
    )


@partial(jax.jit, static_argnums=0, static_argnames=("activation", "interpret"))
def both_passes(ffn, ids, x, gates, w, activation="silu", interpret=True):
    act = ACTIVATIONS[activation]
    y, vjp = jax.vjp(lambda x, gates, w: ffn(x, ids, gates, w, act, interpret), x, gates, w)
    return y, *vjp(jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype))


def assert_close(got, want, tolerance):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * abs(b).max(), equal_nan=False)


def assert_matches_reference(ids, x, gates, w, **options):
    """Memory starts as NaN in the interpreter, so a row that nothing wrote would show."""
    got, want = (both_passes(f, ids, x, gates, w, **options) for f in (gpu_ffn, reference_ffn))
    assert_close(got, want, TOLERANCES[x.dtype.name])
    return got


@settings(max_examples=3)
@given(seed=st.integers(0, 2**31))
def test_any_routing_matches_the_reference(seed):
    assert_matches_reference(random_ids(T, K, E, seed), *inputs(seed=seed))


@pytest.mark.parametrize("expert", [-1, 1])
def test_every_token_may_choose_the_same_expert_or_none(expert):
    assert_matches_reference(np.full((T, K), expert, np.int32), *inputs())


def test_nans_without_an_expert_reach_nothing():
    ids, (x, gates, w) = np.resize(np.int32([0, 2, -1, 0, 2, E, -7, 2**31 - 1]), (T, K)), inputs()
    unused = (ids < 0) | (ids >= E)
    gates[unused] = x[unused.all(1)] = np.nan
    y, dx, dgates, dw = assert_matches_reference(ids, x, gates, w)
    empty_expert = [d[1] for d in jax.tree.leaves(dw)]
    for zeros in (y[unused.all(1)], dx[unused.all(1)], dgates[unused], *empty_expert):
        assert not zeros.any()


def test_plain_float32_experts_of_several_blocks():
    ids = np.resize(np.int32([1, 1, 0]), (30, K))
    arrays = inputs(30, experts=2, width=TILE + 2, hidden=TILE + 3, gated=False, dtype="float32")
    assert_matches_reference(ids, *arrays, activation="gelu")


def test_one_token_without_gradients():
    x, gates, w = inputs(tokens=1, dtype="float32")
    w = jax.tree.map(lambda a: a.astype(jnp.bfloat16), w)
    args = x, np.int32([[2, 0]]), gates, w, ACTIVATIONS["relu2"], True
    assert_close(gpu_ffn(*args), reference_ffn(*args), TOLERANCES["float32"])


@settings(max_examples=50)
@given(seed=st.integers(0, 2**31))
def test_every_assignment_has_one_row_in_a_tile_of_its_expert(seed):
    ids, x = random_ids(300, K, 5, seed), np.arange(1.0, 301, dtype=np.float32)[:, None]
    plan, _ = jax.jit(plan_tiles, static_argnums=2)(ids, np.ones(ids.shape, np.float32), 5)
    ids = np.where(np.tril(ids[:, :, None] == ids[:, None], -1).any(-1), -1, ids)  # Repeats merge.
    tiles, used = np.asarray(plan.layout.rows_TxK)[ids >= 0] // TILE, ids[ids >= 0]
    assert (np.asarray(plan.experts_M)[tiles] == used).all()
    bounds = np.asarray(plan.bounds_E1)
    assert ((bounds[used] <= tiles) & (tiles < bounds[used + 1])).all()
    assert (
        to_tokens(plan.layout, to_tiles(plan.layout, jnp.asarray(x)))
        == x * (ids >= 0).sum(1)[:, None]
    ).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_rewriting_keeps_an_activation_and_its_derivative(activation):
    def function(x):
        y, vjp = jax.vjp(ACTIVATIONS[activation], x)
        return [y, *vjp(jnp.ones_like(y))]

    x = jnp.linspace(-12, 12, 2001)
    got = jax.jit(partial(call_rewritten, function))(x)
    np.testing.assert_allclose(got, jax.jit(function)(x), rtol=1e-6, atol=2e-6)


MIXTRAL, OLMOE, DEEPSEEK = (4096, 14336, 8, 2), (2048, 1024, 64, 8), (7168, 2048, 16, 8)


@pytest.mark.parametrize(
    ("sizes", "tokens", "dtype", "gated", "activation"),
    [
        (MIXTRAL, 65536, "bfloat16", True, "silu"),
        (OLMOE, 16384, "float32", True, "gelu"),
        (DEEPSEEK, 65536, "bfloat16", True, "gelu_tanh"),
        (MIXTRAL, 1, "bfloat16", False, "relu2"),
        (OLMOE, 1000, "float32", False, "relu"),
    ],
)
def test_lowers_for_cuda(sizes, tokens, dtype, gated, activation, monkeypatch):
    (d, f, e, k), array = sizes, partial(jax.ShapeDtypeStruct, dtype="float32")
    w = ExpertWeights(array((e, d, f)), array((e, d, f)) if gated else None, (), array((e, f, d)))
    args = array((tokens, k), dtype="int32"), array((tokens, d), dtype=dtype), array((tokens, k)), w
    traced = both_passes.trace(gpu_ffn, *args, activation=activation, interpret=False)
    # Two blocks share an SM's 228 KiB, and CUDA takes 1 KiB for each. Lowering fails above this.
    monkeypatch.setattr("jax.experimental.mosaic.gpu.core._SMEM_SIZE_BOUND", 113 * 1024)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 6 + gated


def test_lowers_checkpointed_in_a_scan_in_a_shard_map():
    ids, (x, gates, w) = random_ids(T, K, E), inputs(gated=False)
    mesh, rows = Mesh(np.array(jax.devices()[:1]), ("data",)), PartitionSpec("data")

    @partial(jax.shard_map, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    def model(x, ids, gates):
        @jax.checkpoint
        def layer(x, _):
            return x + gpu_ffn(x, ids, gates, w, ACTIVATIONS["silu"], False), None

        return jax.lax.scan(layer, x, length=2)[0]

    gradient = jax.jit(jax.grad(lambda x: model(x, ids, gates).sum()))
    assert "@mosaic_gpu" in gradient.trace(x).lower(lowering_platforms=("cuda",)).as_text()


def test_what_is_unsupported_is_named(monkeypatch):
    x, _, w = inputs()

    def on(kind, w=w, interpret=False):
        return unsupported_reason(
            Options(jax.nn.silu, interpret), Shapes.of(x, w), Device("gpu", kind)
        )

    assert on("cpu", interpret=True) is on("NVIDIA H100 PCIe") is on("NVIDIA GH200 480GB") is None
    assert "Hopper" in on("NVIDIA A100-SXM4-80GB") and "Hopper" in on("NVIDIA B200")
    assert "hidden layers" in on("NVIDIA H200", w._replace(hidden_ExFxF=(w.out_ExFxD,)))
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "JAX 0.11" in on("NVIDIA H200")
