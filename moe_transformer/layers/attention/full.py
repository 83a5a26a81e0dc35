"""Global attention."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from moe_transformer.context import Context
from moe_transformer.layers.attention.base import Attention
from moe_transformer.layers.layer import State
from moe_transformer.registry import register


@register.layer("global")
class Global(Attention):
    """Each token attends to its whole document or, in a causal stack, to all of it so far."""

    def attend(
        self, q_BxLxHxC: Array, k_BxLxGxC: Array, v_BxLxGxC: Array, context: Context, state: State
    ) -> tuple[Array, State]:
        positions, segments = context.positions, context.segments
        if state is None:
            keys, values = k_BxLxGxC, v_BxLxGxC
            visible_BxLxS = segments[:, :, None] == segments[:, None]
            if context.causal:
                visible_BxLxS &= positions[:, None] <= positions[:, :, None]
        else:
            capacity = state[0].shape[1]
            slots = (
                jnp.arange(len(positions))[:, None],
                jnp.where(context.valid, positions, capacity),
            )
            state = keys, values = (
                state[0].at[slots].set(k_BxLxGxC, mode="drop"),
                state[1].at[slots].set(v_BxLxGxC, mode="drop"),
            )
            visible_BxLxS = jnp.arange(capacity) <= positions[:, :, None]
        return self.softmax_attention(q_BxLxHxC, keys, values, visible_BxLxS, context), state

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        """Keys and values, each in the slot of its position."""
        shape = (len(context.positions), max_length, self.kv_heads)
        return jnp.zeros((*shape, self.key_size), dtype), jnp.zeros(
            (*shape, self.value_size), dtype
        )

    def mixing_flops(self, length: int) -> float:
        return 2 * length * self.heads * (self.key_size + self.value_size)
