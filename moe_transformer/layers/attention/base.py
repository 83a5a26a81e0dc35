"""Projections, heads, rotary positions and dropout, for every kind of attention."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.config import Count, Experiment, Rate, Section
from moe_transformer.context import Context
from moe_transformer.errors import UserError
from moe_transformer.layers.layer import Layer, State, Stats
from moe_transformer.layers.positions import rotate
from moe_transformer.parameters import project, weight
from moe_transformer.registry import register


@register.section("attention")
class AttentionConfig(Section):
    num_heads: Count = 4
    """Query heads."""
    num_kv_heads: Count | None = None
    """Key and value heads, each shared by a group of query heads. By default one for each."""
    key_size: Count | None = None
    """Channels of a query or key head. By default the model's width over `num_heads`."""
    value_size: Count | None = None
    """Channels of a value head. By default `key_size`."""
    rotary: bool = True
    """Whether queries and keys are rotated by their position."""
    rotary_base: pydantic.PositiveFloat = 10_000.0
    """The longest rotary wavelength, over 2π."""
    dropout: Rate = 0.0
    """Dropout on the attention weights."""

    @pydantic.model_validator(mode="after")
    def _groups_are_even(self) -> Self:
        if self.num_kv_heads and self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"attention.num_kv_heads={self.num_kv_heads} does not divide "
                f"attention.num_heads={self.num_heads}."
            )
        return self


class Attention(Layer):
    """Multi-head attention, less the choice of visible keys, which `attend` makes."""

    sections: ClassVar[tuple[type[Section], ...]] = (AttentionConfig,)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.config = attention = config[AttentionConfig]
        self.heads = attention.num_heads
        self.kv_heads = attention.num_kv_heads or self.heads
        if not attention.key_size and width % self.heads:
            raise UserError(
                f"attention.num_heads={self.heads} does not divide model.hidden_size={width}. "
                "Change one of them, or set attention.key_size."
            )
        self.key_size = attention.key_size or width // self.heads
        self.value_size = attention.value_size or self.key_size
        if attention.rotary and self.key_size % 2:
            raise UserError(
                f"attention.rotary turns pairs of channels, and a head has {self.key_size}. "
                "Set an even attention.key_size."
            )
        self.w_q = weight(rngs, (width, self.heads * self.key_size), ("width", "heads"))
        self.w_k = weight(rngs, (width, self.kv_heads * self.key_size), ("width", "heads"))
        self.w_v = weight(rngs, (width, self.kv_heads * self.value_size), ("width", "heads"))
        self.w_o = weight(rngs, (self.heads * self.value_size, width), ("heads", "width"))

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        rows = x_BxLxD.shape[:2]
        q = project(x_BxLxD, self.w_q).reshape(*rows, self.heads, -1)
        k = project(x_BxLxD, self.w_k).reshape(*rows, self.kv_heads, -1)
        v = project(x_BxLxD, self.w_v).reshape(*rows, self.kv_heads, -1)
        if self.config.rotary:
            q, k = (rotate(a, context.positions, self.config.rotary_base) for a in (q, k))
        y_BxLxHxC, state = self.attend(q, k, v, context, state)
        return project(y_BxLxHxC.reshape(*rows, -1), self.w_o), state, Stats()

    def attend(
        self, q_BxLxHxC: Array, k_BxLxGxC: Array, v_BxLxGxC: Array, context: Context, state: State
    ) -> tuple[Array, State]:
        raise NotImplementedError

    def softmax_attention(
        self,
        q_BxLxHxC: Array,
        k_BxSxGxC: Array,
        v_BxSxGxC: Array,
        visible_BxLxS: Array,
        context: Context,
    ) -> Array:
        """Each query's weighted mean of the values that it sees, with float32 weights."""
        batch, length, heads, size = q_BxLxHxC.shape
        q = q_BxLxHxC.reshape(batch, length, self.kv_heads, -1, size)
        logits = jnp.einsum("blgrc,bsgc->bgrls", q, k_BxSxGxC, preferred_element_type=jnp.float32)
        logits = jnp.where(visible_BxLxS[:, None, None], logits * size**-0.5, -1e30)
        weights = context.dropout(jax.nn.softmax(logits), self.config.dropout).astype(q.dtype)
        return jnp.einsum("bgrls,bsgc->blgrc", weights, v_BxSxGxC).reshape(batch, length, heads, -1)
