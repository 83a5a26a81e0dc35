"""A dense and a grouped projection, and their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from moe_transformer.core.weights import Slice, sliced
from moe_transformer.kernels.native import ffi
from moe_transformer.kernels.native.primitive import run_kernel


def native_linear(
    plain: Callable[..., Array], x: Array, w: Array | Slice, transposed: bool, dtype: Any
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

    inputs = x, sliced(w), *ffi.in_place(w)
    return run_kernel(lambda x, w, *_: plain(x, w), forward, backward, *inputs, is_matmul=True)


def native_grouped_linear(
    plain: Callable[..., Array], x: Array, ids: Array, w_ExIxO: Array | Slice
) -> Array:
    """`plain(x, ids, w)`. Each gradient is a call of its own, so a frozen matrix costs none."""
    in_bfloat16, experts = x.dtype == jnp.bfloat16, w_ExIxO.shape[0]

    def product(a: Array, ids: Array, w: Array, transposed: bool) -> Array:
        shape = *a.shape[:-1], w.shape[1 if transposed else 2]
        inputs = a, ids.reshape(-1, 1), w
        return ffi.call("grouped_linear", inputs, [shape, shape], transposed, in_bfloat16)[0]

    def forward(x: Array, ids: Array, w: Array, *stacked: Array, save: bool) -> Any:
        if stacked:
            ids = jnp.where((ids >= 0) & (ids < experts), ids + stacked[1] * experts, -1)
            w = stacked[0].reshape(-1, *w.shape[1:])
        return [product(x, ids, w, False).astype(x.dtype)], []

    def backward(inputs: Sequence[Array], _: object, cotangents: Sequence[Array]) -> list[Any]:
        (x, ids, w, *_), (dy,) = inputs, cotangents
        (dw,) = ffi.call("grouped_outer", [x, ids.reshape(-1, 1), dy], [w.shape], in_bfloat16)
        return [product(dy, ids, w, True), None, dw]

    inputs = x, ids.astype(jnp.int32), sliced(w_ExIxO), *ffi.in_place(w_ExIxO)
    return run_kernel(lambda x, ids, w, *_: plain(x, ids, w), forward, backward, *inputs)
