"""Attention from a decoder to its encoder."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from moe_transformer.context import Context
from moe_transformer.errors import UserError
from moe_transformer.kernels.attention import Span
from moe_transformer.layers.attention.base import Attention
from moe_transformer.layers.attention.full import is_dense
from moe_transformer.layers.layer import State, Stats
from moe_transformer.registry import register


@register.layer("cross")
class Cross(Attention):
    """Each token attends to its document's part of the encoder's memory, with no rotation."""

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        k, v, segments_BxS = state or self.init_state(context, 0, x_BxLxD.dtype)
        ours_BxLxS = context.segments[..., None] == segments_BxS[:, None]
        start = ours_BxLxS.argmax(-1)
        span = Span(start, start + jnp.where(context.valid, ours_BxLxS.sum(-1), 0), start)
        q, dense = self.queries(x_BxLxD, None), is_dense(self.config, k.shape[1])
        attended = self.attend_over(q, k, v, span, context, dense=dense)
        return self.output(attended, x_BxLxD.dtype), state, Stats()

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        """The memory is projected here, once."""
        if context.memory is None or context.memory_segments is None:
            raise UserError("the layer cross attends to an encoder, and this stack has none.")
        return *self.keys_and_values(context.memory.astype(dtype), None), context.memory_segments
