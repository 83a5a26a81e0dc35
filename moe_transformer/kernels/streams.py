"""What residual rules do with a token's several vectors. On a CPU each has a native kernel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.kernels.native import ffi
from moe_transformer.kernels.native.primitive import Kernel, run_kernel

Arrays = Sequence[Array]
FLOOR = 1e-6
"""What DeepSeek-V4 adds to the weights by which it reads and mixes streams."""
_TOKENS_IN_A_PIECE = 128
"""Of a sum over tokens. It is fixed, so that the sum is the same on any number of threads."""


class Reading(NamedTuple):
    streams_NxD: Array
    """As they were given. Use these from here on, and one kernel adds up all their gradients."""
    logits_M: Array
    x_D: Array


def read_streams(streams_NxD: Array, w_IxM: Array, b_M: Array, epsilon: float) -> Reading:
    """A token's logits are norm(streams) w + b. The first N's sigmoids weigh its streams into x."""
    (*tokens, count, width), dtype = streams_NxD.shape, streams_NxD.dtype

    def plain(streams_NxD: Array, w_IxM: Array, b_M: Array) -> Arrays:
        x_I = streams_NxD.reshape(*tokens, -1).astype(jnp.float32)
        logits_M = x_I @ w_IxM * inverse_rms(x_I, epsilon) + b_M
        reads_Nx1 = jax.nn.sigmoid(logits_M[..., :count, None]) + FLOOR
        return [streams_NxD, logits_M, (reads_Nx1 * streams_NxD).sum(-2).astype(dtype)]

    def forward(*inputs: Array, save: bool) -> tuple[Arrays, Arrays]:
        shapes = (*tokens, len(inputs[2])), (*tokens, width)
        logits_M, x_D = ffi.call("read_streams_forward", inputs, shapes, epsilon, FLOOR)
        return [inputs[0], logits_M, x_D.astype(dtype)], [logits_M] * save

    def backward(inputs: Arrays, saved: Arrays, cotangents: Arrays, _: Any) -> Arrays:
        pieces = math.ceil(math.prod(tokens) / _TOKENS_IN_A_PIECE)
        shapes = inputs[0].shape, (pieces, *inputs[1].shape[::-1]), saved[0].shape
        arrays = *inputs, *saved, *cotangents
        dstreams, dw_PxMxI, dlogits = ffi.call(
            "read_streams_backward", arrays, shapes, epsilon, FLOOR
        )
        return dstreams, dw_PxMxI.sum(0).T, dlogits.sum(range(len(tokens)))

    inputs = streams_NxD, w_IxM.astype(jnp.float32), b_M.astype(jnp.float32)
    run = Kernel(plain, forward, backward) if ffi.takes_whole(*inputs) else plain
    return Reading(*run(*inputs))


def mix_streams(weights_MxN: Array, *streams: Array) -> Array:
    """`[..., M, D]`: a token's weights times its N vectors, which `streams` hold between them."""
    dtype = streams[0].dtype
    shape = *weights_MxN.shape[:-1], streams[0].shape[-1]

    def plain(weights_MxN: Array, *streams: Array) -> Array:
        x_NxD = jnp.concatenate(streams, -2)
        return (weights_MxN[..., None] * x_NxD[..., None, :, :]).sum(-2).astype(dtype)

    def forward(*inputs: Array, save: bool) -> tuple[Arrays, Arrays]:
        return [ffi.call("mix_streams_forward", inputs, [shape])[0].astype(dtype)], []

    def backward(inputs: Arrays, saved: Arrays, dy: Arrays, _: Any) -> Arrays:
        return ffi.call("mix_streams_backward", [*inputs, *dy], [a.shape for a in inputs])

    inputs = weights_MxN.astype(jnp.float32), *streams
    return (
        run_kernel(plain, forward, backward, *inputs)
        if ffi.takes_whole(*inputs)
        else plain(*inputs)
    )


def inverse_rms(x: Array, epsilon: float) -> Array:
    """`[..., 1]`, in float32: what an RMSNorm multiplies `x` by."""
    return jax.lax.rsqrt((x.astype(jnp.float32) ** 2).mean(-1, keepdims=True) + epsilon)


def sinkhorn(logits_NxN: Array, iterations: int, epsilon: float) -> Array:
    """Makes each matrix doubly stochastic: a softmax of its rows, then columns and rows in turn."""
    # With the tokens last, vector instructions work on many at once.
    z_NxNxT = jnp.moveaxis(logits_NxN.reshape(-1, *logits_NxN.shape[-2:]), 0, -1)
    m_NxNxT = jax.nn.softmax(z_NxNxT.astype(jnp.float32), 1) + epsilon
    shape = m_NxNxT.shape

    def plain(m: Array) -> Array:
        def normalized(m: Array, axis: int) -> Array:
            return m / (m.sum(axis, keepdims=True) + epsilon)

        return jax.lax.fori_loop(
            1, iterations, lambda _, m: normalized(normalized(m, 1), 0), normalized(m, 0)
        )

    def forward(m: Array, save: bool) -> tuple[Arrays, Arrays]:
        return ffi.call("sinkhorn", [m], [shape], iterations, epsilon), []

    def backward(inputs: Arrays, saved: Arrays, dy: Arrays, _: Any) -> Arrays:
        return ffi.call("sinkhorn", [*inputs, *dy], [shape], iterations, epsilon)

    m_NxNxT = (
        run_kernel(plain, forward, backward, m_NxNxT)
        if ffi.takes_whole(m_NxNxT)
        else plain(m_NxNxT)
    )
    return jnp.moveaxis(m_NxNxT, -1, 0).reshape(logits_NxN.shape)
