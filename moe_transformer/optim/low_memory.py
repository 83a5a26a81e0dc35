"""Low-memory updates, as diet experts take: factored second moments, and stochastic rounding."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from moe_transformer.core.parameters import Arrays
from moe_transformer.kernels.hashing import mix


def scale_by_factored_moments(decay: float, epsilon: float) -> optax.GradientTransformation:
    """Adam with no momentum, and each expert's second moment as rows times columns.

    Optax's factors the two largest axes, one of which may be the experts.
    """

    def init(params: Arrays) -> dict[str, Any]:
        rows = jax.tree.map(lambda w: jnp.zeros(w.shape[:-1]), params)
        columns = jax.tree.map(lambda w: jnp.zeros((*w.shape[:-2], w.shape[-1])), params)
        return {"count": jnp.zeros((), jnp.int32), "rows": rows, "columns": columns}

    def update(grads: Arrays, state: dict[str, Any], params: Any) -> tuple[Arrays, dict[str, Any]]:
        count = state["count"] + 1

        def moment(old: Arrays, axis: int) -> Arrays:
            squares = jax.tree.map(lambda g: (g**2).mean(axis), grads)
            return optax.tree.update_moment(squares, old, decay, 1)

        def scaled(g_ExIxO: Array, rows_ExI: Array, columns_ExO: Array) -> Array:
            rows_ExI /= rows_ExI.mean(-1, keepdims=True) + 1e-30
            columns_ExO /= 1 - decay**count
            u_ExIxO = g_ExIxO / (rows_ExI[..., None] ** 0.5 * columns_ExO[:, None] ** 0.5 + epsilon)
            # An expert that was long idle has small moments, and would take one huge step.
            return u_ExIxO * jax.lax.rsqrt((u_ExIxO**2).mean((1, 2), keepdims=True).clip(1))

        rows, columns = moment(state["rows"], -1), moment(state["columns"], -2)
        state = {"count": count, "rows": rows, "columns": columns}
        return jax.tree.map(scaled, grads, rows, columns), state

    return optax.GradientTransformation(init, update)


def stochastic_round(x: Array, key: Array) -> Array:
    """Float32 to one of its two neighbours in bfloat16, so that the mean is `x`.

    The noise is a hash of each place, which the compiler fuses and never stores.
    """
    noise = jax.random.bits(key)
    for size in x.shape:
        noise = mix(noise[..., None] + jnp.arange(size, dtype=jnp.uint32))
    bits = (x.view(jnp.uint32) + (noise >> 16)) & jnp.uint32(0xFFFF0000)
    return jnp.where(jnp.isfinite(x), bits.view(jnp.float32), x).astype(jnp.bfloat16)
