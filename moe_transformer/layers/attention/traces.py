"""Reads the weights out of any kind of attention, though none of them stores its weights."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core.context import Context
from moe_transformer.layers.layer import Stats


def weight_traces(attend: Callable[[Array], Array], v_BxSxGxC: Array, context: Context) -> Stats:
    """`attention`, [B, L, H, S]: the share of each key's value in each query's result.

    That result is linear in the values, so it is what `attend` makes of values that mark one key
    in each channel. A sink takes its part after this.
    """
    if context.trace != "attention":
        return Stats()
    _, slots, _, channels = v_BxSxGxC.shape
    zeros = jnp.zeros_like(v_BxSxGxC)

    def weights_from(first: Array) -> Array:
        marks_SxC = jnp.arange(slots)[:, None] == first + jnp.arange(channels)
        return attend(zeros + marks_SxC[:, None]) - attend(zeros)

    parts = jax.lax.map(weights_from, jnp.arange(0, slots, channels))
    return Stats(traces={"attention": jnp.concatenate(parts, -1)[..., :slots]})
