"""A dense projection and its two gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from moe_transformer.kernels.native import ffi
from moe_transformer.kernels.native.primitive import run_kernel


def native_linear(
    plain: Callable[..., Array], x: Array, w: Array, transposed: bool, dtype: Any
) -> Array:
    """`plain(x, w)`, which is `x @ w` or `x @ w.T` in `dtype`. `w` is read as it is stored."""
    in_bfloat16, outputs = x.dtype == jnp.bfloat16, w.shape[not transposed]

    def product(a: Array, b: Array, shape: Sequence[int], *transposes: bool) -> Array:
        return ffi.call("linear", [a, b], [shape], *transposes, in_bfloat16)[0]

    def forward(x: Array, w: Array, save: bool) -> tuple[list[Array], list[Array]]:
        return [product(x, w, (*x.shape[:-1], outputs), False, transposed).astype(dtype)], []

    def backward(inputs: Sequence[Array], _: object, cotangents: Sequence[Array]) -> list[Array]:
        (x, w), (dy,) = inputs, cotangents
        left, right = (dy, x) if transposed else (x, dy)
        return [
            product(dy, w, x.shape, False, not transposed),
            product(left, right, w.shape, True, False),
        ]

    return run_kernel(plain, forward, backward, x, w, is_matmul=True)
