"""The gated delta rule (Yang et al., 2024), in chunks of C tokens. K and V count channels.

For each token, S <- decay S; S <- S + beta k (v - k S); and the output is q S. The decay is one
number, or one for each of the K rows of S.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moe_transformer.core import sharding
from moe_transformer.kernels.native import ffi
from moe_transformer.kernels.native.primitive import Kernel

_exact = functools.partial(jnp.matmul, precision="highest")


def delta_rule(
    q_BxLxHxK: Array,
    k_BxLxHxK: Array,
    v_BxLxHxV: Array,
    controls_BxLxHxN: Array,
    state_BxKxHxV: Array,
    *,
    chunk: int,
) -> Sequence[Array]:
    """The outputs and the last state, in float32. On a CPU a native kernel runs the recurrence.

    A token's controls are beta, the logarithms of its 1 or K decays, and 1 if it empties S first.
    """
    inputs = q_BxLxHxK, k_BxLxHxK, v_BxLxHxV, controls_BxLxHxN, state_BxKxHxV
    run: Any = functools.partial(chunked_delta_rule, chunk=chunk)
    run = Kernel(run, _forward, _backward) if ffi.takes(*inputs) else run
    wide = (a.astype(jnp.float32) for a in inputs)
    return sharding.per_shard(run, ("batch", None, "heads"), *wide)


def chunked_delta_rule(
    q_BxLxHxK: Array,
    k_BxLxHxK: Array,
    v_BxLxHxV: Array,
    controls_BxLxHxN: Array,
    state_BxKxHxV: Array,
    *,
    chunk: int,
) -> list[Array]:
    length = q_BxLxHxK.shape[1]
    size = min(chunk, length)

    def in_chunks(a: Array) -> Array:
        """[chunks, B, H, C, ...]. A token of zeros changes nothing."""
        a = jnp.pad(a, [(0, -length % size if axis == 1 else 0) for axis in range(a.ndim)])
        return jnp.moveaxis(a.reshape(len(a), -1, size, *a.shape[2:]), (1, 3), (0, 2))

    q, k, v, controls = map(in_chunks, (q_BxLxHxK, k_BxLxHxK, v_BxLxHxV, controls_BxLxHxN))
    beta_Cx1, log_decay_CxK, starts = controls[..., :1], controls[..., 1:-1], controls[..., -1]
    documents = starts.cumsum(-1)
    sees_CxC = (documents[..., :, None] == documents[..., None, :]) & jnp.tri(size, dtype=bool)
    # Sums within each document, so that not even rounding passes from one to the next.
    so_far_CxK = jnp.where(sees_CxC[..., None], log_decay_CxK[..., None, :, :], 0).sum(-2)
    between_CxCxK = so_far_CxK[..., :, None, :] - so_far_CxK[..., None, :, :]
    decays_CxCxK = jnp.exp(jnp.where(sees_CxC[..., None], between_CxCxK, -jnp.inf))
    kept_CxK = jnp.where(documents[..., None] == 0, jnp.exp(so_far_CxK), 0)

    def overlaps(a_CxK: Array) -> Array:
        """[C, C]: with each earlier key, as far as that has not decayed."""
        if log_decay_CxK.shape[-1] == 1:
            return decays_CxCxK[..., 0] * (a_CxK @ k.mT)
        return (a_CxK[..., :, None, :] * decays_CxCxK * k[..., None, :, :]).sum(-1)

    # What a token writes depends on what those before it wrote: a triangular system.
    writes = beta_Cx1 * jnp.concatenate([v, kept_CxK * k], -1)
    writes = _unit_lower_inverse(beta_Cx1 * overlaps(k)) @ writes

    def step(state_KxV: Array, own: Any) -> tuple[Array, Any]:
        values_CxV, erasers_CxK, keys_KxC, kept_Kx1 = own
        written_CxV = values_CxV - erasers_CxK @ state_KxV
        return kept_Kx1 * state_KxV + keys_KxC @ written_CxV, (state_KxV, written_CxV)

    keys = (k * decays_CxCxK[..., -1, :, :]).mT
    each = *jnp.split(writes, [v.shape[-1]], -1), keys, kept_CxK[..., -1, :, None]
    last, (states, written) = jax.lax.scan(step, state_BxKxHxV.swapaxes(1, 2), each)
    y = jnp.moveaxis((kept_CxK * q) @ states + overlaps(q) @ written, (0, 2), (1, 3))
    return [y.reshape(len(y), -1, *y.shape[3:])[:, :length], last.swapaxes(1, 2)]


@jax.custom_jvp
def _unit_lower_inverse(a_CxC: Array) -> Array:
    """Of the identity plus what is below the diagonal, by joining blocks of 1, 2, 4 and so on.

    Matmuls suit an accelerator, and two of LAPACK's solvers at once can deadlock XLA's threads.
    """
    size = a_CxC.shape[-1]
    (rows, columns), inverse = np.indices((size, size)), jnp.eye(size) + jnp.zeros_like(a_CxC)
    for bit in range((size - 1).bit_length()):
        joins = ((rows ^ columns) >> bit == 1) & (rows > columns)
        inverse -= _exact(_exact(inverse, jnp.where(joins, a_CxC, 0)), inverse)
    return inverse


@_unit_lower_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _unit_lower_inverse(*primals)
    return inverse, -_exact(_exact(inverse, jnp.tril(tangents[0], -1)), inverse)


def _forward(*inputs: Array, save: bool) -> tuple[Sequence[Array], Sequence[Array]]:
    return ffi.call("delta_rule_forward", inputs, [inputs[2].shape, inputs[4].shape]), []


def _backward(
    inputs: Sequence[Array], saved: Sequence[Array], cotangents: Sequence[Array], _: Any
) -> Sequence[Array]:
    return ffi.call("delta_rule_backward", [*inputs, *cotangents], [a.shape for a in inputs])
