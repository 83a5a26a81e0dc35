"""Attention from a decoder to its encoder."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.kernels.attention import Span
from moe_transformer.layers.attention.base import Attention
from moe_transformer.layers.attention.full import is_dense
from moe_transformer.layers.attention.kv_cache import document_ends, read
from moe_transformer.layers.attention.traces import weight_traces
from moe_transformer.layers.layer import State, Stats


@register.layer("cross")
class Cross(Attention):
    """Each token attends to its document's part of the encoder's memory, with no rotation."""

    reads_memory = True

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        super().__init__(config.override({"attention.rotary": False}), width, rngs)

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        k, v, segments_BxS = state or self.init_state(context, 0, x_BxLxD.dtype)
        start = jax.vmap(jnp.searchsorted)(jax.lax.cummax(segments_BxS, 1), context.segments)
        found = context.valid & (read(segments_BxS, start) == context.segments)
        span = Span(start, jnp.where(found, read(document_ends(segments_BxS), start), start), start)
        q, dense = self.queries(x_BxLxD, context.positions), is_dense(self.config, k.shape[1])
        attended = self.attend_over(q, k, v, span, context, dense=dense)
        stats = weight_traces(lambda v: self.attend_over(q, k, v, span, context).values, v, context)
        return self.output(self.gated(attended, x_BxLxD), x_BxLxD.dtype), state, stats

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        """The memory is projected here, once."""
        if context.memory is None or context.memory_segments is None:
            raise UserError("the layer cross attends to an encoder, and this stack has none.")
        segments_BxS = jnp.asarray(context.memory_segments)
        return *self.keys_and_values(context.memory.astype(dtype), 0 * segments_BxS), segments_BxS
