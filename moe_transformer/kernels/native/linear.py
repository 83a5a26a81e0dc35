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

    def forward(x: Array, w: Array, *stacked: Array, save: bool) -> tuple[list[Array], list[Array]]:
        return [product([x, *(stacked or [w])], y_shape, False, transposed).astype(dtype)], []

    def backward(inputs: Sequence[Array], _: object, cotangents: Sequence[Array]) -> list[Array]:
        (x, w, *_), (dy,) = inputs, cotangents
        return [
            product([dy, w], x.shape, False, not transposed),
            product((dy, x) if transposed else (x, dy), w.shape, True, False),
        ]

    inputs = x, w, *slices.operands(w)
    return run_kernel(lambda x, w, *_: plain(x, w), forward, backward, *inputs, is_matmul=True)
