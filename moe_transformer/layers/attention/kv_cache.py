"""Where a token's keys are kept, and which of them it may see."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.context import Context
from moe_transformer.kernels.attention import Span
from moe_transformer.layers.layer import State


def update_kv_cache(arrays: Any, context: Context, state: State) -> tuple[Any, Span, State]:
    """The `[B, L, ...]` arrays of all tokens so far, each token's span of them, and the new state.

    Without a state they are `arrays` themselves. A state has a slot for each position.
    """
    if state is None:
        return arrays, document_span(context), None
    positions = context.positions
    state = write(state, arrays, positions, context.valid)
    stop = jnp.where(context.valid, positions + 1, 0)
    return state, Span(jnp.zeros_like(stop), stop, positions), state


def document_span(context: Context) -> Span:
    """Each token's document within its row: all of it, or in a causal stack all of it so far."""
    own = jnp.broadcast_to(jnp.arange(context.segments.shape[1]), context.segments.shape)
    stop = own + 1 if context.causal else document_ends(context.segments)
    start = jnp.maximum(own - context.positions, 0)
    return Span(start, jnp.where(context.valid, stop, start), own)


def document_ends(segments_BxL: Array) -> Array:
    """For each slot, the slot after its document."""
    length = segments_BxL.shape[1]
    is_last = segments_BxL != jnp.pad(segments_BxL[:, 1:], ((0, 0), (0, 1)))
    return jax.lax.cummin(jnp.where(is_last, jnp.arange(length) + 1, length), 1, reverse=True)


def write(cache: Any, arrays: Any, slots_BxL: Array, wanted_BxL: Array) -> Any:
    def put(old: Array, new: Array) -> Array:
        slots = jnp.where(wanted_BxL, slots_BxL, old.shape[1])
        return old.at[jnp.arange(len(old))[:, None], slots].set(new, mode="drop")

    return jax.tree.map(put, cache, arrays)


def read(a_BxS: Array, slots_BxL: Array) -> Array:
    """The given slots of each row. One out of range reads the nearest."""
    return jax.vmap(lambda a, slots: jnp.take(a, slots, 0, mode="clip"))(a_BxS, slots_BxL)
