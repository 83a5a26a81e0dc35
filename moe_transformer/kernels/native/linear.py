"""A dense and a grouped projection, and their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from moe_transformer.core.weights import Slice
from moe_transformer.kernels.native import ffi
from moe_transformer.kernels.native.primitive import run_kernel


def native_linear(
    plain: Callable[..., Array],
    x: Array,
    w: Array | Slice,
    outputs: int,
    transposed: bool,
    dtype: Any,
) -> Array:
    """`plain(x, w)`, which is `x @ w` or `x @ w.T` in `dtype`. `w` is read as it is stored."""
    in_bfloat16, y_shape = x.dtype == jnp.bfloat16, (*x.shape[:-1], outputs)

    def product(operands: Sequence[Any], shape: Sequence[int], *transposes: bool) -> Array:
        return ffi.call("linear", operands, [shape], *transposes, in_bfloat16)[0]

    def forward(x: Array, w: Array | Slice, save: bool) -> tuple[list[Array], list[Array]]:
        return [product([x, w], y_shape, False, transposed).astype(dtype)], []

    def backward(inputs: Any, saved: Any, cotangents: Any, wanted: Sequence[int]) -> list[Any]:
        (x, w), (dy,) = inputs, cotangents
        dx = product([dy, w], x.shape, False, not transposed)
        if 1 not in wanted:
            return [dx, None]
        return [dx, product((dy, x) if transposed else (x, dy), w.shape, True, False)]

    return run_kernel(plain, forward, backward, x, w, is_matmul=True)


def native_grouped_linear(
    plain: Callable[..., Array], x: Array, ids: Array, w_ExIxO: Array | Slice, outputs: int
) -> Array:
    """`plain(x, ids, w)`, which multiplies each row of `x` by the matrix of its id."""
    in_bfloat16, widths = x.dtype == jnp.bfloat16, (outputs, x.shape[-1])

    def product(a: Array, ids: Array, w: Array | Slice, transposed: bool) -> Array:
        shape = *a.shape[:-1], widths[transposed]
        inputs = a, ids.reshape(-1, 1), w
        return ffi.call("grouped_linear", inputs, [shape, shape], transposed, in_bfloat16)[0]

    def forward(x: Array, ids: Array, w: Array | Slice, save: bool) -> Any:
        return [product(x, ids, w, False).astype(x.dtype)], []

    def backward(inputs: Any, saved: Any, cotangents: Any, wanted: Sequence[int]) -> list[Any]:
        (x, ids, w), (dy,) = inputs, cotangents
        if 2 not in wanted:
            return [product(dy, ids, w, True), None, None]
        (dw,) = ffi.call("grouped_outer", [x, ids.reshape(-1, 1), dy], [w.shape], in_bfloat16)
        return [product(dy, ids, w, True), None, dw]

    return run_kernel(plain, forward, backward, x, ids.astype(jnp.int32), w_ExIxO)
