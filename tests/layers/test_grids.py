"""The layers on grids against XLA's own convolutions and pooling."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from moe_transformer import Experiment, UserError
from moe_transformer.core.sharding import make_mesh
from moe_transformer.models import Stack
from tests.reference.vectors import whole

close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
WIDTH = 4
SHAPES = [(8, 5), (4, 3, 5)]


def build(layers, shape, **settings):
    grid = {"width": shape[-1], "height": shape[-2]}
    bare = {"model": {"preprocess": "none", "postprocess": "none"}}
    stack = Stack(Experiment(bare | {"grid": grid} | settings), WIDTH, nnx.Rngs(0), layers)
    return stack, np.random.default_rng(0).standard_normal((2, *shape, WIDTH), np.float32)


def apply(stack, x, **fields):
    flat = x.reshape(len(x), -1, WIDTH)
    return jax.jit(lambda m, a: m(a, whole(a, **fields))[0])(stack, flat).reshape(x.shape)


def xla_convolution(x, taps, padding, **options):
    rank = x.ndim - 2
    w = taps[...].reshape(*[round(len(taps[...]) ** (1 / rank))] * rank, WIDTH, WIDTH)
    axes = "XYZ"[:rank]
    options = {"window_strides": (1,) * rank} | options
    numbers = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    return lax.conv_general_dilated(x, w, padding=padding, dimension_numbers=numbers, **options)


def xla_pool(x, kind, size, stride, padding):
    rank = x.ndim - 2
    window = (1, *[size] * rank, 1), (1, *[stride] * rank, 1), [(0, 0), *[padding] * rank, (0, 0)]
    if kind == "max":
        return lax.reduce_window(x, -jnp.inf, lax.max, *window)
    sums, counts = (lax.reduce_window(a, 0.0, lax.add, *window) for a in (x, np.ones_like(x)))
    return sums / counts


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("causal", "dilation"), [(True, 1), (False, 2)])
def test_convolution(shape, causal, dilation):
    name, rank = f"conv{len(shape)}d", len(shape)
    stack, x = build(f"{name}[dilation={dilation}]", shape)
    padding = [(2 * dilation, 0) if causal else (dilation, dilation)] * rank
    taps = getattr(stack, f"{name}_0").filter.taps
    wanted = xla_convolution(x, taps, padding, rhs_dilation=(dilation,) * rank)
    close(apply(stack, x, causal=causal), jax.nn.relu(wanted))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["max", "mean"])
def test_pooling(shape, kind):
    stack, x = build(f"pool{len(shape)}d[pool={kind}]", shape)
    close(apply(stack, x - 2, causal=False), xla_pool(x - 2, kind, 3, 1, (1, 1)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("down", "is_image"), [("conv", True), ("max", False)])
def test_a_coarse_layer_is_a_strided_and_a_transposed_convolution(shape, down, is_image):
    rank = len(shape)
    stack, x = build(f"coarse{rank}d[down={down}](conv{rank}d)", shape)
    layer, same, twos = getattr(stack, f"coarse{rank}d_0"), [(1, 1)] * rank, (2,) * rank
    if down == "conv":
        small = xla_convolution(x, layer.down.taps, same, window_strides=twos)
    else:
        small = xla_pool(x, "max", 2, 2, (0, 1))
    inner = getattr(layer.inner, f"conv{rank}d_0").filter.taps
    small = jax.nn.relu(xla_convolution(small, inner, same))
    padding = [(1, 2 - side % 2) for side in shape]
    wanted = xla_convolution(small, layer.up.taps, padding, lhs_dilation=twos)
    close(apply(stack, x, causal=False, image_shape=shape if is_image else None), wanted)


@pytest.mark.parametrize("stride", [2, 4])
def test_at_a_kernel_of_the_stride_each_cell_goes_down_and_comes_back_alone(stride):
    stack, x = build(f"coarse2d[stride={stride},kernel={stride}](ffn)", (8, 8))
    moved = x.copy()
    moved[:, -1, -1] += 1
    cell = np.zeros(x.shape, bool)
    cell[:, -stride:, -stride:] = True
    a, b = (apply(stack, y, causal=False) for y in (x, moved))
    np.testing.assert_array_equal(a != b, cell)


@pytest.mark.parametrize("shape", SHAPES)
def test_cutting_the_first_axis_over_devices_changes_nothing_and_gathers_nothing(shape):
    rank = len(shape)
    stack, x = build(f"conv{rank}d,pool{rank}d", shape)
    flat = x.reshape(2, math.prod(shape), WIDTH)

    def grad():
        return jax.jit(jax.grad(lambda a: (stack(a, whole(a, causal=False))[0] ** 2).sum()))

    wanted = grad()(flat)
    with jax.set_mesh(make_mesh("context=4")):
        program = grad().lower(flat).compile()
        close(program(flat), wanted)
    assert "collective-permute" in program.as_text()
    assert "all-gather" not in program.as_text()


def test_what_cannot_work_is_refused():
    with pytest.raises(UserError, match=r"grid\.kernel must be 4 or more"):
        build("coarse2d[stride=4](ffn)", (4, 4))
    with pytest.raises(UserError, match="needs a volume"):
        apply(*build("conv3d", (4, 4)), image_shape=(4, 4))
    for layers in ("lconv[normalization=batch]", "lstm[bidirectional=true]"):
        with pytest.raises(UserError, match="this stack is causal"):
            build(layers, (4, 4))
