"""Memory-compressed attention (Liu et al., 2018)."""

from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.registry import register
from moe_transformer.kernels import ACTIVATIONS
from moe_transformer.kernels.attention import Span
from moe_transformer.layers.attention.base import Attention
from moe_transformer.layers.attention.kv_cache import document_span, read, write
from moe_transformer.layers.attention.reductions import REDUCTIONS
from moe_transformer.layers.attention.settings import AttentionConfig
from moe_transformer.layers.attention.traces import weight_traces
from moe_transformer.layers.ffn import Activation
from moe_transformer.layers.layer import State, Stats


@register.section("compressed")
class CompressedConfig(Section):
    factor: Annotated[int, pydantic.Field(ge=2, le=4096)] = 4
    """The tokens in a block."""
    reduction: Literal["conv", "attention", "mean"] = "conv"
    """How a block becomes one vector."""
    activation: Activation | None = None
    """Applied to that vector."""


@register.layer("compressed")
class Compressed(Attention):
    """Each token attends to one entry for each complete block of its document.

    If the reduction `leads`, the first token is an entry too, and a block is seen from the token
    after it. If not, a block is seen from its last token, and the softmax has a sink.
    """

    sections = (CompressedConfig, AttentionConfig)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.compressed = compressed = config[CompressedConfig]
        reduction = REDUCTIONS[compressed.reduction]
        if not (reduction.leads or config[AttentionConfig].sink):
            config = config.override({"attention.sink": "zero"})
        super().__init__(config, width, rngs)
        self.reduce = reduction(compressed.factor, width, self.heads, self.key_size, rngs)
        self.block_sizes += (compressed.factor,)

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        factor, lead, positions = self.compressed.factor, int(self.reduce.leads), context.positions
        length = x_BxLxD.shape[1]
        # Packed, a row may have as many entries as tokens.
        cache, recent_BxFxD = state or self._empty(context, length, x_BxLxD.dtype)
        joined = jnp.concatenate([recent_BxFxD, x_BxLxD], 1)

        # A block's entry takes the place of its last token, and is then moved to the next slot.
        closes_BxL = context.valid & (positions % factor == factor - 1)
        most = -(-length // factor)
        ends = jax.vmap(lambda row: jnp.flatnonzero(row, size=most, fill_value=length))(closes_BxL)
        reduced = self.reduce(read(joined, ends[..., None] + 1 + jnp.arange(factor)))
        if self.compressed.activation:
            reduced = ACTIVATIONS[self.compressed.activation](reduced)
        entries_BxLxD = write(x_BxLxD, reduced, ends, ends < length)
        is_entry_BxL = closes_BxL | (context.valid & (positions < lead))

        start, last = jnp.zeros_like(positions), positions
        if state is None:
            document = document_span(context)
            start = read(is_entry_BxL.cumsum(1) - is_entry_BxL, document.start)
            last = document.stop - document.start - 1
        slots = start + lead + (positions + 1) // factor - 1
        cache = write(cache, self.keys_and_values(entries_BxLxD, positions), slots, is_entry_BxL)

        count = lead + (last + 1 - (lead if context.causal else 0)) // factor
        span = Span(start, jnp.where(context.valid, start + count, start), slots)
        q, (k, v) = self.queries(x_BxLxD, positions), cache
        attended = self.attend_over(q, k, v, span, context)
        if state is not None:
            state = cache, read(joined, context.valid.sum(1, keepdims=True) + jnp.arange(factor))
        stats = weight_traces(lambda v: self.attend_over(q, k, v, span, context).values, v, context)
        return self.output(self.gated(attended, x_BxLxD), x_BxLxD.dtype), state, stats

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        """The entries' keys and values, and the latest tokens, of which the next block is made."""
        return self._empty(context, 1 + max_length // self.compressed.factor, dtype)

    def keys_seen(self, length: int) -> float:
        return length / self.compressed.factor

    def _empty(self, context: Context, entries: int, dtype: Any) -> State:
        shape = len(context.positions), self.compressed.factor, self.w_q.shape[0]
        return super().init_state(context, entries, dtype), jnp.zeros(shape, dtype)
