"""Functions of the last axis, on a native kernel where one can run and else in plain JAX."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.kernels.native import ffi
from moe_transformer.kernels.native import rows as native


def rms_norm(x: Array, scale_D: Array, epsilon: float) -> Array:
    """RMSNorm, in float32 or wider."""

    def plain(x: Array, scale_D: Array) -> Array:
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        return x * (jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon) * scale_D)

    if x.shape[-1:] == scale_D.shape and ffi.takes_whole(x, scale_D):
        return native.rms_norm(plain, x, scale_D, epsilon)
    return plain(x, scale_D)


def rope(x_BxLxHxC: Array, angles_BxLxC: Array) -> Array:
    """Turns channels i and i + C/2 of each head by the i-th angle. Angles get no gradient."""

    def plain(x: Array, cos: Array, sin: Array) -> Array:
        pairs = x.reshape(*x.shape[:-1], 2, -1)
        cos, sin = cos[..., None, None, :], sin[..., None, None, :]
        # By the matrix's columns: reversing the pairs instead cost a CPU a tenth of a small step.
        turned = pairs[..., :1, :] * jnp.concatenate([cos, sin], -2)
        turned += pairs[..., 1:, :] * jnp.concatenate([-sin, cos], -2)
        return turned.reshape(x.shape).astype(x.dtype)

    shape = *x_BxLxHxC.shape[:2], x_BxLxHxC.shape[3] // 2
    angles = jnp.broadcast_to(jax.lax.stop_gradient(angles_BxLxC), shape)
    is_native = x_BxLxHxC.shape[3] % 2 == 0 and ffi.takes_whole(x_BxLxHxC, angles)
    run = partial(native.rope, plain) if is_native else plain
    return run(x_BxLxHxC, jnp.cos(angles), jnp.sin(angles))


def softmax(z: Array) -> Array:
    return native.softmax(jax.nn.softmax, z) if _takes_float32(z) else jax.nn.softmax(z)


def logsumexp(z: Array) -> Array:
    plain = partial(jax.nn.logsumexp, axis=-1)
    return native.logsumexp(plain, z) if _takes_float32(z) else plain(z)


def top_k(scores: Array, k: int) -> tuple[Array, Array]:
    """As `lax.top_k`, for a router. The kernel's time grows with k."""
    if not (0 < k <= min(scores.shape[-1], 32) and _takes_float32(scores)):
        return jax.lax.top_k(scores, k)
    ids = native.top_ids(lambda a: jax.lax.top_k(a, k)[1], jax.lax.stop_gradient(scores), k)
    return jnp.take_along_axis(scores, ids, -1, mode="promise_in_bounds"), ids


def take_rows(table_VxD: Array, ids: Array) -> Array:
    """`table[ids]`. On a CPU, XLA would widen all of a bfloat16 table to read one row."""

    def plain(table: Array, ids: Array) -> Array:
        return table[ids]

    if table_VxD.dtype == jnp.bfloat16 and ids.size and ffi.takes_whole(table_VxD):
        return native.take_rows(plain, table_VxD, ids.astype(jnp.int32))
    return plain(table_VxD, ids)


def _takes_float32(z: Array) -> bool:
    return z.dtype == jnp.float32 and ffi.takes_whole(z)
