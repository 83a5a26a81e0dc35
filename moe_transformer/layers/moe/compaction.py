"""Runs wrapped layers on some of a row's tokens. C is the length of the buffer that holds them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core.context import Context
from moe_transformer.layers.layer import Layer, State, Stats
from moe_transformer.routing.documents import document_rank


def run_chosen(
    inner: Layer, x_BxLxD: Array, chosen_BxL: Array, capacity: int, context: Context, state: State
) -> tuple[Array, State, Stats]:
    """The chosen tokens' outputs in their own places, and zero elsewhere.

    They count their positions among themselves. A row has at most `capacity` of them.
    """
    rows_Bx1 = jnp.arange(len(x_BxLxD))[:, None]
    slots_BxC = jnp.argsort(~chosen_BxL, 1, stable=True)[:, :capacity]
    valid_BxC = chosen_BxL[rows_Bx1, slots_BxC]
    done_B, inner_state = (None, None) if state is None else state

    if context.slots is None:
        context = context.replace(slots=jnp.indices(chosen_BxL.shape)[1])
    names = "segments", "tokens", "tasks", "coordinates", "slots"
    fields = jax.tree.map(lambda a: a[rows_Bx1, slots_BxC], {n: getattr(context, n) for n in names})
    own = context.replace(**fields | {"segments": fields["segments"] * valid_BxC})
    positions_BxC = document_rank(jnp.zeros((*slots_BxC.shape, 1)), own)[..., 0]
    positions_BxC += 0 if done_B is None else done_B[:, None]
    own = own.replace(positions=positions_BxC * valid_BxC).scope("inner")

    y_BxCxD, inner_state, stats = inner(x_BxLxD[rows_Bx1, slots_BxC], own, inner_state)

    def put_back(a_BxC: Array) -> Array:
        """The others get zero or, for an id, -1."""
        a_BxL = a_BxC[rows_Bx1, (chosen_BxL.cumsum(1) - 1).clip(0)]
        nothing = -1 if jnp.issubdtype(a_BxC.dtype, jnp.integer) else 0
        return jnp.where(jnp.expand_dims(chosen_BxL, range(2, a_BxL.ndim)), a_BxL, nothing)

    stats = dataclasses.replace(stats, traces=jax.tree.map(put_back, stats.traces))
    state = None if done_B is None else (done_B + chosen_BxL.sum(1), inner_state)
    return put_back(y_BxCxD), state, Stats().merge("inner", stats)


def init_chosen(inner: Layer, context: Context, max_length: int, dtype: Any) -> State:
    """How many tokens each row has sent in, and the wrapped layers' state."""
    done_B = jnp.zeros(len(context.positions), jnp.int32)
    return done_B, inner.init_state(context, max_length, dtype)
