"""Sums and ranks within each document of a packed row."""

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core.context import Context


def document_numbers(context: Context) -> Array:
    """[B, L]: counts a row's runs of one segment id from 0, those of padding too."""
    return (jnp.diff(context.segments, prepend=context.segments[:, :1]) != 0).cumsum(1)


def document_sum(x: Array, context: Context) -> Array:
    """For each token, the sum of `[B, L, ...]` over its document."""

    def row(x: Array, numbers_L: Array) -> Array:
        return jax.ops.segment_sum(x, numbers_L, len(x), indices_are_sorted=True)[numbers_L]

    return jax.vmap(row)(x, document_numbers(context))


def document_length(context: Context) -> Array:
    """[B, L]: that of each token's document."""
    return document_sum(jnp.ones_like(context.segments), context)


def document_rank(scores_BxLxE: Array, context: Context) -> Array:
    """How many tokens of its document score higher, in each column. An earlier one wins a tie."""
    numbers_BxL = document_numbers(context)
    starts_BxL = jax.vmap(jnp.searchsorted)(numbers_BxL, numbers_BxL)
    numbers_BxLxE = jnp.broadcast_to(numbers_BxL[..., None], scores_BxLxE.shape)
    order_BxLxE = jnp.lexsort((-jax.lax.stop_gradient(scores_BxLxE), numbers_BxLxE), axis=1)
    return order_BxLxE.argsort(1) - starts_BxL[..., None]
