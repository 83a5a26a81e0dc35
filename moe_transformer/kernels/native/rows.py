"""Kernels that treat each row alone. XLA on a CPU takes several passes over memory for each.

Each takes the plain function that it stands in for, and then that function's arguments.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.kernels.native import ffi
from moe_transformer.kernels.native.primitive import run_kernel

Plain = Callable[..., Array]
Arrays = Sequence[Array]
_ROWS_IN_A_PIECE = 128
"""Of a sum over rows. It is fixed, so that the sum is the same on any number of threads."""


def rms_norm(plain: Plain, x: Array, scale_D: Array, epsilon: float) -> Array:
    shape = x.shape
    pieces = math.ceil(x.size / len(scale_D) / _ROWS_IN_A_PIECE), len(scale_D)

    def forward(*inputs: Array, save: bool) -> tuple[Arrays, Arrays]:
        return ffi.call("rms_norm_forward", inputs, [shape], epsilon), []

    def backward(inputs: Arrays, saved: Arrays, dy: Arrays, _: Any) -> Arrays:
        dx, dscale_PxD = ffi.call("rms_norm_backward", [*inputs, *dy], [shape, pieces], epsilon)
        return dx, dscale_PxD.sum(0)

    return run_kernel(plain, forward, backward, x, scale_D)


def rope(plain: Plain, x: Array, cos: Array, sin: Array) -> Array:
    shape = x.shape

    def forward(*inputs: Array, save: bool) -> tuple[Arrays, Arrays]:
        return [ffi.call("rope", inputs, [shape], 1)[0].astype(inputs[0].dtype)], []

    def backward(inputs: Arrays, saved: Arrays, dy: Arrays, _: Any) -> list[Any]:
        return [*ffi.call("rope", [*dy, *inputs[1:]], [shape], -1), None, None]

    return run_kernel(plain, forward, backward, x, cos, sin)


def softmax(plain: Plain, z: Array) -> Array:
    shape = z.shape

    def forward(z: Array, save: bool) -> tuple[Arrays, Arrays]:
        _, p = ffi.call("softmax_forward", [z], [shape[:-1], shape])
        return [p], [p] * save

    def backward(inputs: Arrays, p: Arrays, dp: Arrays, _: Any) -> Arrays:
        return ffi.call("softmax_backward", [*p, *dp], [shape])

    return run_kernel(plain, forward, backward, z)


def logsumexp(plain: Plain, z: Array) -> Array:
    shape = z.shape

    def forward(z: Array, save: bool) -> tuple[Arrays, Arrays]:
        (log_total,) = ffi.call("softmax_forward", [z], [shape[:-1]])
        return [log_total], [log_total] * save

    def backward(inputs: Arrays, log_total: Arrays, cotangent: Arrays, _: Any) -> Arrays:
        return ffi.call("logsumexp_backward", [*inputs, *log_total, *cotangent], [shape])

    return run_kernel(plain, forward, backward, z)


def top_ids(plain: Plain, scores: Array, k: int) -> Array:
    """`scores` must have no gradient."""

    def forward(scores: Array, save: bool) -> tuple[Arrays, Arrays]:
        return ffi.call("top_k", [scores], [(*scores.shape[:-1], k)], dtype=jnp.int32), []

    return run_kernel(plain, forward, lambda *_: [None], scores)


def take_rows(plain: Plain, table_VxD: Array, ids: Array) -> Array:
    shape = *ids.shape, table_VxD.shape[1]

    def forward(table: Array, ids: Array, save: bool) -> tuple[Arrays, Arrays]:
        return [ffi.call("take_rows", [table, ids], [shape])[0].astype(table.dtype)], []

    def backward(inputs: Arrays, saved: Arrays, dy: Arrays, _: Any) -> Sequence[Any]:
        return jax.vjp(plain, *inputs)[1](*dy)

    return run_kernel(plain, forward, backward, table_VxD, ids)
