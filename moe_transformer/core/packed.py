"""Matrices of 8-bit and 4-bit integers, with a scale for each 32 inputs of each output.

A matrix `[..., I, O]` is stored as bytes `[..., O / 16, I / 32, block]`. A block starts with its
codes, as `[quad, output, 4]`: each four bytes are consecutive inputs, which a CPU's integer dot
product takes at once. In 4 bits, a byte's high half is the code of 16 inputs later. After the codes
come the 16 outputs' scales. kernels/native/src/packed.h reads the same layout.
"""

import jax
import jax.numpy as jnp
from jax import Array

GROUP, TILE = 32, 16
"""The inputs that share a scale, and the outputs in a block."""
_SHRINKS = 1.0, 0.94, 0.88
"""Of a group's range: where the search for its 4-bit grid starts."""


def fits(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and shape[-2] % GROUP == 0 and shape[-1] % TILE == 0


def unpacked_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    *leading, tiles, groups, _ = shape
    return *leading, groups * GROUP, tiles * TILE


def round_inputs(x: Array) -> Array:
    """Rounds each group of a product's inputs to 8 bits. Gradients pass as if it did not."""
    groups = jax.lax.stop_gradient(x).astype(jnp.float32).reshape(*x.shape[:-1], -1, GROUP)
    largest = jnp.abs(groups).max(-1, keepdims=True)
    rounded = jnp.round(groups * jnp.where(largest > 0, 127 / largest, 0)) * (largest / 127)
    return rounded.reshape(x.shape).astype(x.dtype) + (x - jax.lax.stop_gradient(x))


@jax.jit
def pack_int8(matrix: Array) -> Array:
    """A weight is `scale * (code - 128)`, with the scale in bfloat16."""
    groups = _to_groups(matrix)
    # Rounding the scale to bfloat16 must not push the largest weight past 127.
    scales = (jnp.abs(groups).max(-2) * (1.004 / 127)).astype(jnp.bfloat16)
    codes = jnp.round(_divided(groups, scales.astype(jnp.float32)[..., None, :])) + 128
    return jnp.concatenate([_to_quads(codes.astype(jnp.uint8)), _bytes_of(scales)], -1)


def unpack_int8(blocks: Array) -> Array:
    codes, scales = jnp.split(blocks, [GROUP * TILE], -1)
    return _from_groups((_from_quads(codes).astype(jnp.float32) - 128) * _scales_of(scales))


@jax.jit
def pack_int4(matrix: Array) -> Array:
    """A weight is `scale * (code - zero / 16)`, with the scale in bfloat16 and the zero a byte.

    Each group takes the grid of least squared error among a few, each refined by regression.
    """
    groups = _to_groups(matrix)
    low, high = (f(groups, -2, keepdims=True, initial=0) for f in (jnp.min, jnp.max))

    def stored(scale: Array, offset: Array) -> tuple[Array, Array]:
        scale = scale.astype(jnp.bfloat16).astype(jnp.float32)
        return scale, jnp.round(16 * _divided(-offset, scale)).clip(0, 255) / 16

    def codes_on(scale: Array, zero: Array) -> Array:
        return jnp.round(_divided(groups, scale) + zero).clip(0, 15)

    def refined(scale: Array, zero: Array) -> tuple[Array, Array]:
        codes = codes_on(scale, zero)
        mean_code, mean_weight = codes.mean(-2, keepdims=True), groups.mean(-2, keepdims=True)
        variance = ((codes - mean_code) ** 2).sum(-2, keepdims=True)
        slope = _divided(((codes - mean_code) * groups).sum(-2, keepdims=True), variance)
        return stored(slope, mean_weight - slope * mean_code)

    def error_of(scale: Array, zero: Array) -> Array:
        """Over the range, so that tiny and huge weights neither underflow nor overflow."""
        errors = _divided(scale * (codes_on(scale, zero) - zero) - groups, high - low)
        return (errors**2).sum(-2, keepdims=True)

    scale, zero = stored((high - low) / 15, low)
    least = error_of(scale, zero)
    for shrink in _SHRINKS:
        grid = refined(*refined(*stored(shrink * (high - low) / 15, shrink * low)))
        is_better = (error := error_of(*grid)) < least
        scale, zero, least = (
            jnp.where(is_better, a, b)
            for a, b in zip((*grid, error), (scale, zero, least), strict=True)
        )
    codes = _to_nibbles(codes_on(scale, zero).astype(jnp.uint8))
    zeros = (16 * zero[..., 0, :]).astype(jnp.uint8)
    return jnp.concatenate([codes, _bytes_of(scale[..., 0, :].astype(jnp.bfloat16)), zeros], -1)


def unpack_int4(blocks: Array) -> Array:
    codes, scales, zeros = jnp.split(blocks, [GROUP * TILE // 2, GROUP * TILE // 2 + 2 * TILE], -1)
    zeros = zeros[..., None, :].astype(jnp.float32) / 16
    return _from_groups((_from_nibbles(codes).astype(jnp.float32) - zeros) * _scales_of(scales))


@jax.jit
def pack_mxfp4(matrix: Array) -> Array:
    """A weight is a 4-bit float (E2M1) times `2 ** (scale - 127)`. One that was so stays exact."""
    groups = _to_groups(matrix)
    _, exponents = jnp.frexp(jnp.abs(groups).max(-2))
    exponents = (exponents - 3).clip(-125, 125)
    doubled = 2 * jnp.ldexp(jnp.abs(groups), -exponents[..., None, :])
    sizes = sum(doubled > bound for bound in (0.5, 1.5, 2.5, 3.5, 5, 7, 10))
    codes = _to_nibbles((sizes + 8 * (groups < 0)).astype(jnp.uint8))
    return jnp.concatenate([codes, (exponents + 127).astype(jnp.uint8)], -1)


def unpack_mxfp4(blocks: Array) -> Array:
    codes, exponents = jnp.split(blocks, [GROUP * TILE // 2], -1)
    codes = _from_nibbles(codes).astype(jnp.int32)
    size = codes & 7
    doubled = (size + (size - 4).clip(0) + 2 * (size - 6).clip(0)) * jnp.where(codes < 8, 1, -1)
    halved_scales = ((exponents.astype(jnp.uint32) - 1) << 23).view(jnp.float32)
    return _from_groups(doubled * halved_scales[..., None, :])


def _divided(a: Array, b: Array) -> Array:
    return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), 0)


def _to_groups(matrix: Array) -> Array:
    """From `[..., I, O]` to `[..., tiles, groups, 32, 16]`."""
    *leading, inputs, outputs = matrix.shape
    split = matrix.astype(jnp.float32).reshape(
        *leading, inputs // GROUP, GROUP, outputs // TILE, TILE
    )
    return jnp.moveaxis(split, -2, -4)


def _from_groups(groups: Array) -> Array:
    return jnp.moveaxis(groups, -4, -2).reshape(unpacked_shape(groups.shape[:-1]))


def _to_quads(codes: Array) -> Array:
    """From `[..., inputs, 16]` to bytes in the order `[quad, output, 4]`."""
    return codes.reshape(*codes.shape[:-2], -1, 4, TILE).mT.reshape(*codes.shape[:-2], -1)


def _from_quads(codes: Array) -> Array:
    return codes.reshape(*codes.shape[:-1], -1, TILE, 4).mT.reshape(*codes.shape[:-1], -1, TILE)


def _to_nibbles(codes: Array) -> Array:
    low, high = jnp.split(codes, 2, -2)
    return _to_quads(low | high << 4)


def _from_nibbles(codes: Array) -> Array:
    pairs = _from_quads(codes)
    return jnp.concatenate([pairs & 15, pairs >> 4], -2)


def _bytes_of(scales: Array) -> Array:
    return scales.view(jnp.uint16).view(jnp.uint8)


def _scales_of(stored: Array) -> Array:
    return (stored.view(jnp.uint16).astype(jnp.uint32) << 16).view(jnp.float32)[..., None, :]
