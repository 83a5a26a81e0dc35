"""Attention to nearby tokens (Liu et al., 2018; Beltagy et al., 2020)."""

from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.registry import register
from moe_transformer.kernels.attention import Attended, Span, span_attention
from moe_transformer.kernels.attention.fused import Band
from moe_transformer.layers.attention.base import Attention
from moe_transformer.layers.attention.fusing import Fusing
from moe_transformer.layers.attention.kv_cache import document_span, read, update_kv_cache, write
from moe_transformer.layers.attention.settings import AttentionConfig
from moe_transformer.layers.layer import State


@register.section("local")
class LocalConfig(Section):
    window: Annotated[int, pydantic.Field(ge=1, le=2**29)] = 128
    """The tokens in a window, the query among them, or in a block."""
    band: Literal["sliding", "block"] = "sliding"
    """Whether the window ends at the query, or is the block of the document that holds it."""
    flange: Annotated[int, pydantic.Field(ge=0, le=2**29)] | None = None
    """More tokens: on each side of a block (by default a whole block), or ahead of a sliding
    window (by default as many as it has behind). A causal stack sees nothing ahead."""

    def around(self, positions: Any) -> tuple[Any, Any]:
        """How many tokens a query sees behind it and, unless the stack is causal, ahead of it."""
        if self.band == "sliding":
            return self.window - 1, self.window - 1 if self.flange is None else self.flange
        flange = self.window if self.flange is None else self.flange
        offsets = positions % self.window
        return offsets + flange, self.window - 1 - offsets + flange

    @property
    def reach(self) -> int:
        """The most tokens that a causal query sees."""
        return self.around(self.window - 1)[0] + 1


class Banded(Attention):
    """What the kinds that read the `local` section share."""

    sections = (LocalConfig, AttentionConfig)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        super().__init__(config, width, rngs)
        self.local = config[LocalConfig]
        self.block_sizes += (self.local.window, self.local.reach)

    def attend_nearby(
        self, q: Array, kv: Any, context: Context, ring: State
    ) -> tuple[Attended, State]:
        """Position p is in slot p mod size of the `ring`, so a step costs the same anywhere."""
        if ring is None:
            span = document_span(context)
            halo = self.local.reach - 1, 0 if context.causal else self.local.around(0)[1]
        else:
            positions, size, halo = context.positions, ring[0].shape[1], None
            oldest_Bx1 = positions[:, :1] - size
            in_order_BxS = (oldest_Bx1 + jnp.arange(size)) % size
            end_Bx1 = positions[:, :1] + context.valid.sum(1, keepdims=True)
            survives_BxL = context.valid & (positions >= end_Bx1 - size)
            ring, kv = (
                write(ring, kv, positions % size, survives_BxL),
                jax.tree.map(lambda a, b: jnp.concatenate([read(a, in_order_BxS), b], 1), ring, kv),
            )
            own = positions - oldest_Bx1
            span = Span(jnp.maximum(own - positions, 0), jnp.where(context.valid, own + 1, 0), own)
        (k, v), span = kv, span.near(*self.local.around(context.positions))._replace(halo=halo)
        return self.attend_over(q, k, v, span, context), ring


@register.layer("local")
class Local(Banded, Fusing):
    """Each token attends to a sliding window, or to its own block and the one before."""

    def fused_band(self, causal: bool) -> Band | None:
        return Band(True, self.local.window) if causal and self.local.band == "sliding" else None

    def attend(
        self, q_BxLxHxC: Array, k_BxLxGxC: Array, v_BxLxGxC: Array, context: Context, state: State
    ) -> tuple[Attended, State]:
        if state is None and (fused := self.attend_fused(q_BxLxHxC, k_BxLxGxC, v_BxLxGxC, context)):
            return fused, None
        return self.attend_nearby(q_BxLxHxC, (k_BxLxGxC, v_BxLxGxC), context, state)

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        return super().init_state(context, min(max_length, self.local.reach), dtype)

    def keys_seen(self, length: int) -> float:
        return min(length, self.local.reach)


@register.layer("pseudolocal")
class Pseudolocal(Banded):
    """The band of `local` as a mask on all the scores: its oracle, at the cost of `global`."""

    def attend(
        self, q_BxLxHxC: Array, k_BxLxGxC: Array, v_BxLxGxC: Array, context: Context, state: State
    ) -> tuple[Attended, State]:
        (k, v), span, state = update_kv_cache((k_BxLxGxC, v_BxLxGxC), context, state)
        span = span.near(*self.local.around(context.positions))
        return span_attention(q_BxLxHxC, k, v, span, *self._scoring(context), dense=True), state
