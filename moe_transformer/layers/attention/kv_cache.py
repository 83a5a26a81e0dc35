"""The KV cache: where a token's keys are kept, and which of them it may see."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core.context import Context
from moe_transformer.core.weights import BITS, Slice, as_bits, sliced
from moe_transformer.kernels.attention import Span
from moe_transformer.layers.layer import State


class KVCache(NamedTuple):
    """A layer's state that a loop over stacked layers hands over whole, to be updated in place."""

    arrays: Any
    layer: Array | None = None
    """In such a loop, this layer's number. The arrays are then `[B, layers, S, ...]`."""

    @classmethod
    def of(cls, arrays: Any) -> "KVCache":
        return cls(jax.tree.map(as_bits, arrays))

    def in_place(self) -> Any:
        """Returns this layer's arrays, each as a `Slice` if it is stacked or is held as bits."""

        def part(array: Array) -> Array | Slice:
            if self.layer is not None:
                return Slice(array, self.layer, axis=1)
            return Slice(array[:, None], jnp.int32(0), axis=1) if array.dtype == BITS else array

        return jax.tree.map(part, self.arrays)


def update_kv_cache(arrays: Any, context: Context, state: State) -> tuple[Any, Span, State]:
    """The `[B, L, ...]` arrays of all tokens so far, each token's span of them, and the new state.

    Without a state they are `arrays` themselves. A state has a slot for each position.
    """
    if state is None:
        behind = context.segments.shape[1] - 1
        halo = behind, 0 if context.causal else behind
        return arrays, document_span(context)._replace(halo=halo), None
    positions = context.positions
    stop = jnp.where(context.valid, positions + 1, 0)
    span = Span(jnp.zeros_like(stop), stop, positions)
    if not isinstance(state, KVCache):
        state = write(state, arrays, positions, context.valid)
        return state, span, state
    layer = () if state.layer is None else (state.layer,)
    state = state._replace(arrays=write(state.arrays, arrays, positions, context.valid, *layer))
    return jax.tree.map(lambda _, cache: sliced(cache), arrays, state.in_place()), span, state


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


def write(cache: Any, arrays: Any, slots_BxL: Array, wanted_BxL: Array, *layer: Array) -> Any:
    """Puts tokens in their slots. Given a `layer`, the cache is `[B, layers, S, ...]`."""

    def put(old: Array, new: Array) -> Array:
        slots = jnp.where(wanted_BxL, slots_BxL, old.shape[1 + len(layer)])
        new = new.astype(jnp.bfloat16).view(BITS) if old.dtype == BITS else new
        return old.at[jnp.arange(len(old))[:, None], *layer, slots].set(new, mode="drop")

    return jax.tree.map(put, cache, arrays)


def read(a_BxS: Array, slots_BxL: Array) -> Array:
    """The given slots of each row. One out of range reads the nearest."""
    return jax.vmap(lambda a, slots: jnp.take(a, slots, 0, mode="clip"))(a_BxS, slots_BxL)
