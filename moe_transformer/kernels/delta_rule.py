"""The gated delta rule (Yang et al., 2024), in chunks of C tokens. K and V count channels.

For each token, S <- decay S; S <- S + beta k (v - k S); and the output is q S.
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
    controls_BxLxHx3: Array,
    state_BxKxHxV: Array,
    *,
    chunk: int,
) -> Sequence[Array]:
    """The outputs and the last state, in float32. On a CPU a native kernel runs the recurrence.

    A token's controls are beta, the logarithm of its decay, and 1 if it empties S first.
    """
    inputs = q_BxLxHxK, k_BxLxHxK, v_BxLxHxV, controls_BxLxHx3, state_BxKxHxV
    run: Any = functools.partial(chunked_delta_rule, chunk=chunk)
    run = Kernel(run, _forward, _backward) if ffi.takes(*inputs) else run
    wide = (a.astype(jnp.float32) for a in inputs)
    return sharding.per_shard(run, ("batch", None, "heads"), *wide)


def chunked_delta_rule(
    q_BxLxHxK: Array,
    k_BxLxHxK: Array,
    v_BxLxHxV: Array,
    controls_BxLxHx3: Array,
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

    q, k, v, controls = map(in_chunks, (q_BxLxHxK, k_BxLxHxK, v_BxLxHxV, controls_BxLxHx3))
    beta, log_decay, starts = jnp.unstack(controls, axis=-1)
    documents = starts.cumsum(-1)
    sees_CxC = (documents[..., :, None] == documents[..., None, :]) & jnp.tri(size, dtype=bool)
    # Sums within each document, so that not even rounding passes from one to the next.
    so_far = jnp.where(sees_CxC, log_decay[..., None, :], 0).sum(-1)
    decays_CxC = jnp.exp(jnp.where(sees_CxC, so_far[..., :, None] - so_far[..., None, :], -jnp.inf))
    kept_Cx1 = jnp.where(documents == 0, jnp.exp(so_far), 0)[..., None]

    # What a token writes depends on what those before it wrote: a triangular system.
    writes = beta[..., None] * jnp.concatenate([v, kept_Cx1 * k], -1)
    writes = _unit_lower_inverse(beta[..., None] * decays_CxC * (k @ k.mT)) @ writes

    def step(state_KxV: Array, own: Any) -> tuple[Array, Any]:
        values_CxV, erasers_CxK, keys_KxC, kept = own
        written_CxV = values_CxV - erasers_CxK @ state_KxV
        return kept * state_KxV + keys_KxC @ written_CxV, (state_KxV, written_CxV)

    keys = k.mT * decays_CxC[..., -1:, :]
    each = *jnp.split(writes, [v.shape[-1]], -1), keys, kept_Cx1[..., -1:, :]
    last, (states, written) = jax.lax.scan(step, state_BxKxHxV.swapaxes(1, 2), each)
    y = jnp.moveaxis((kept_Cx1 * q) @ states + (decays_CxC * (q @ k.mT)) @ written, (0, 2), (1, 3))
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
