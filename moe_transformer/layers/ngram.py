"""Hashed n-gram embeddings, as in Engram (Cheng et al., 2026) and Qwen 4. N counts the tables.

Each n-gram that ends at a token is hashed to a row of several tables. With those rows joined as e,
u = sigmoid(signed root of norm(x) . norm(e W_k) / root D) e W_v, and y = u + silu(conv(norm(u))).
"""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Count, Experiment, Grows, Section
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import as_weight, weight
from moe_transformer.core.registry import register
from moe_transformer.kernels.convolution import convolve
from moe_transformer.kernels.hashing import mix
from moe_transformer.kernels.linear import project
from moe_transformer.layers.conv.windows import Window
from moe_transformer.layers.layer import Layer, State, Stats
from moe_transformer.layers.norms import NormConfig


@register.section("ngram")
class NGramConfig(Section):
    order: Annotated[int, pydantic.Field(ge=2, le=16)] = 3
    """The longest n-gram. The shortest has 2 tokens."""
    heads: Annotated[int, pydantic.Field(ge=1, le=64)] = 2
    """Tables for each length. Each has its own hash, so n-grams seldom collide in all."""
    rows: Count = 4096
    """In each table."""
    size: Annotated[Count, Grows.WITH_WIDTH] = 16
    """The channels of a row."""
    kernel: Annotated[int, pydantic.Field(ge=1, le=64)] = 4
    """Taps of the convolution on the output, which are `order` tokens apart."""

    @pydantic.model_validator(mode="after")
    def _rows_can_be_numbered(self) -> "NGramConfig":
        if (self.order - 1) * self.heads * self.rows >= 2**31:
            raise ValueError("the tables of ngram must have fewer than 2^31 rows in all.")
        return self


@register.layer("ngram")
class NGram(Layer):
    """Looks up the last few tokens in hashed tables, and gates what it finds by its input."""

    sections = (NGramConfig,)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.config = own = config[NGramConfig]
        tables, norm = (own.order - 1) * own.heads, NormConfig(epsilon=config[NormConfig].epsilon)
        shape = tables * own.rows, own.size
        self.table = weight(rngs, shape, ("vocab", None), std=0.1, lookup=tables)
        self.w_k, self.w_v = (
            weight(rngs, (tables * own.size, width), (None, "width")) for _ in "kv"
        )
        self.q_norm, self.k_norm, self.conv_norm = (norm.build(width, rngs) for _ in range(3))
        self.taps = weight(rngs, (own.kernel, width), (None, None), std=0)
        self.window = Window(own.kernel, dilation=own.order, behind=own.kernel - 1)
        self.block_sizes = (own.order, self.window.reach)

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        earlier, recent = state or (self._no_tokens(len(x_BxLxD)), None)
        rows_BxLxN, earlier = self.rows(context, earlier)
        found = as_weight(self.table).rows(rows_BxLxN)
        e_BxLxI = found.reshape(*x_BxLxD.shape[:2], -1).astype(x_BxLxD.dtype)
        products_BxLxD = self.q_norm(x_BxLxD) * self.k_norm(project(e_BxLxI, self.w_k))
        match = products_BxLxD.sum(-1, keepdims=True) * x_BxLxD.shape[-1] ** -0.5
        gate_BxLx1 = jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.abs(match).clip(1e-6)))
        u_BxLxD = gate_BxLx1 * project(e_BxLxI, self.w_v)
        normed_BxLxD = self.conv_norm(u_BxLxD).astype(x_BxLxD.dtype)
        mixed_BxLxD, recent = self.window.slide(
            lambda a, at: convolve(a, self.taps[...], at), normed_BxLxD, context, recent
        )
        y_BxLxD = u_BxLxD + jax.nn.silu(mixed_BxLxD.astype(jnp.float32))
        return y_BxLxD.astype(x_BxLxD.dtype), state and (earlier, recent), Stats()

    def rows(self, context: Context, earlier_BxS: Array) -> tuple[Array, Array]:
        """Returns each token's row of each table, and the last tokens, for the next call."""
        if context.tokens is None:
            raise UserError("ngram needs token ids, and an image's encoder has none.")
        own, length = self.config, context.tokens.shape[1]
        # 0 stands for what is before a document.
        ids_BxS = jnp.concatenate([earlier_BxS, context.tokens.astype(jnp.uint32) + 1], 1)
        hashes_BxLxH, by_length = jnp.arange(own.heads, dtype=jnp.uint32), []
        for back in range(own.order):
            ids_BxL = ids_BxS[:, own.order - 1 - back :][:, :length] * (context.positions >= back)
            hashes_BxLxH = mix(mix(hashes_BxLxH + 1) ^ ids_BxL[..., None])
            by_length.append(hashes_BxLxH % own.rows)
        rows_BxLxN = jnp.concatenate(by_length[1:], -1).astype(jnp.int32)
        kept_BxS = context.valid.sum(1, keepdims=True) + jnp.arange(own.order - 1)
        firsts_N = own.rows * jnp.arange(rows_BxLxN.shape[-1])
        return firsts_N + rows_BxLxN, jnp.take_along_axis(ids_BxS, kept_BxS, 1)

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        """The last tokens, and the last inputs of the convolution."""
        recent = self.window.init_state(context, self.taps.shape[-1], dtype)
        return self._no_tokens(len(context.positions)), recent

    def _no_tokens(self, rows: int) -> Array:
        return jnp.zeros((rows, self.config.order - 1), jnp.uint32)
