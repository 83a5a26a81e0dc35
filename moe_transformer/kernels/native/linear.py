"""A dense projection and its two gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from moe_transformer.kernels import slices
from moe_transformer.kernels.native import ffi
from moe_transformer.kernels.native.primitive import run_kernel


def native_linear(
    plain: Callable[..., Array], x: Array, w: Array, transposed: bool, dtype: Any
) -> Array:
    """`plain(x, w)`, which is `x @ w` or `x @ w.T` in `dtype`. `w` is read as it is stored."""
    in_bfloat16, y_shape = x.dtype == jnp.bfloat16, (*x.shape[:-1], w.shape[not transposed])

    def product(operands: Sequence[Array], shape: Sequence[int], *transposes: bool) -> Array:
        return ffi.call("linear", operands, [shape], *transposes, in_bfloat16)[0]

    def forward(*inputs: Array, save: bool) -> tuple[list[Array], list[Array]]:
        return [product(inputs, y_shape, False, transposed).astype(dtype)], []

    def backward(inputs: Sequence[Array], _: object, cotangents: Sequence[Array]) -> list[Array]:
        (x, stacked, *layer), (dy,) = inputs, cotangents
        dx = product([dy, stacked, *layer], x.shape, False, not transposed)
        dw = product((dy, x) if transposed else (x, dy), stacked.shape[-2:], True, False)
        return [dx, jnp.zeros(stacked.shape).at[layer[0]].set(dw) if layer else dw]

    if found := slices.origin(w):
        (stacked,), layer = found
        inputs = x, stacked, layer
        return run_kernel(lambda x, w, i: plain(x, w[i]), forward, backward, *inputs)
    return run_kernel(plain, forward, backward, x, w, is_matmul=True)
