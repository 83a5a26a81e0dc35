"""The oracle is XLA's own convolution, on one document at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from moe_transformer import Experiment, register
from moe_transformer.core import sharding
from moe_transformer.core.parameters import arrays, with_arrays
from moe_transformer.data import Task
from moe_transformer.experiments.checker.building import random_weights
from moe_transformer.experiments.planning.hlo import collective_bytes
from moe_transformer.layers import Context
from moe_transformer.models import model_size
from tests.reference.vectors import close, whole
from tests.tiny import pack

WIDTH = 4


def build(name, settings):
    layer = register.layer[name](Experiment(settings), WIDTH, nnx.Rngs(0))
    return with_arrays(layer, jax.device_put(random_weights(layer, seed=0)))


def packed(*lengths, length, **fields):
    batch = pack([range(n) for n in lengths], length=length)
    x = np.random.default_rng(0).normal(size=(1, length, WIDTH)).astype(np.float32)
    return x, Context(positions=batch["positions"], segments=batch["segments"], **fields)


def oracle(x_LxI, weights, stage, dilation, causal):
    w = weights[f"stages/{stage}/taps"]
    if w.ndim == 2:
        w = w[..., None] * weights[f"stages/{stage}/pointwise"]
    behind, ahead = (len(w) - 1, 0) if causal else ((len(w) - 1) // 2, len(w) // 2)
    padding, order = [(behind * dilation, ahead * dilation)], ("NWC", "WIO", "NWC")
    y = lax.conv_general_dilated(x_LxI[None], w, [1], padding, None, [dilation], order)
    return y[0] + weights[f"stages/{stage}/bias"]


@pytest.mark.parametrize(
    ("name", "kernel", "dilation", "causal"),
    [
        ("conv", 3, 2, True),
        ("conv", 4, 1, False),
        ("sepconv", 5, 3, False),
        ("sepconv", 1, 1, True),
    ],
)
def test_each_packed_document_is_convolved_alone(name, kernel, dilation, causal):
    layer = build(name, {"conv": {"kernel": kernel, "dilation": dilation}})
    x, context = packed(9, 9, length=20, causal=causal)
    y = layer(x, context)[0]
    for own in (slice(0, 9), slice(9, 18)):
        expected = oracle(x[0, own], arrays(layer), 0, dilation, causal)
        close(y[0, own], jnp.maximum(expected, 0) if name == "conv" else expected)


def test_the_block_is_four_convolutions_with_norm_and_relu_between():
    layer = build("conv_block", {"conv_block": {"filter_size": 6, "large_kernel": 5}})
    x, context = packed(12, length=14, causal=False)
    weights, h = arrays(layer), x[0, :12]
    shapes = [weights[f"stages/{i}/taps"].shape for i in range(4)]
    assert shapes == [(3, WIDTH), (3, 6), (5, 6), (5, WIDTH)]
    for i in range(3):
        h = np.asarray(oracle(h, weights, i, 1, False))
        h = h / np.sqrt((h**2).mean(-1, keepdims=True) + 1e-6) * weights[f"norms/{i}/scale"]
        h = np.maximum(h, 0)
    close(layer(x, context)[0][0, :12], oracle(h, weights, 3, 4, False))


@pytest.mark.parametrize("name", ["sepconv_ffn", "conv_block"])
def test_dropout_acts_in_training(name):
    layer, (x, context) = build(name, {f"{name}.dropout": 0.5}), packed(6, length=6)
    run = jax.jit(lambda context: layer(x, context)[0])
    y, z = (run(context.replace(train=True, key=jax.random.key(seed))) for seed in (0, 1))
    assert np.abs(y - z).max() > 0.01


def test_flops_are_the_multiply_adds_of_the_taps_and_the_projection():
    for name, wanted in {"conv": 3 * WIDTH**2, "sepconv": 3 * WIDTH + WIDTH**2}.items():
        layer = build(name, {})
        layer.tasks, layer.config = (Task(),), Experiment().model
        assert model_size(layer, 8)["flops_per_token"] == 2 * wanted


@pytest.mark.parametrize(("causal", "dilation"), [(True, 1), (False, 1), (False, 11), (True, 40)])
def test_devices_exchange_only_the_halos(causal, dilation):
    """The pieces have 8 tokens, so that a wide halo crosses several, or passes the row's end."""
    layer = build("sepconv", {"conv.dilation": dilation})
    x, context = packed(27, 4, length=32, causal=causal)

    def both_ways(x, context):
        y, pull_back = jax.vjp(lambda x: layer(x, context)[0], x)
        return y, pull_back(y)

    expected, mesh = jax.jit(both_ways)(x, context), sharding.make_mesh("context=4")
    cut = NamedSharding(mesh, PartitionSpec(None, "context"))
    inputs = jax.tree.map(lambda a: jax.device_put(a, cut) if np.ndim(a) else a, (x, context))
    with jax.set_mesh(mesh):
        compiled = jax.jit(both_ways).lower(*inputs).compile()
        jax.tree.map(close, jax.device_get(compiled(*inputs)), expected)
    tokens = min(2 * dilation, 24)
    numbers = 2 * WIDTH + 1  # A vector, its gradient and its segment id
    assert collective_bytes(compiled.as_text()) == {"collective-permute": 4 * tokens * numbers}


def test_an_accelerator_gets_the_same_sum_without_a_loop(monkeypatch):
    layer, (x, _) = build("sepconv", {}), packed(6, length=6)
    looped = layer(x, whole(x))[0]
    monkeypatch.setattr(sharding, "on_cpu", lambda: False)
    unrolled = jax.jit(lambda x: layer(x, whole(x))[0])
    close(unrolled(x), looped)
    assert "while" not in unrolled.lower(x).as_text()
