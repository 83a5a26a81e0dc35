"""Projections, heads, rotary positions, sinks and dropout, for every kind of attention."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.config import Experiment, Section
from moe_transformer.context import Context
from moe_transformer.errors import UserError
from moe_transformer.kernels.attention import Attended, Scoring, Span, span_attention
from moe_transformer.kernels.attention.spans import fastest_span_attention
from moe_transformer.layers.attention.patterns import weight_traces
from moe_transformer.layers.attention.settings import AttentionConfig
from moe_transformer.layers.layer import Layer, State, Stats
from moe_transformer.layers.linear import project
from moe_transformer.layers.norms import NormConfig
from moe_transformer.layers.positions import rotate
from moe_transformer.parameters import weight

Project = Callable[[Array, nnx.Param], Array]
_USUAL_KEY_SIZE = 32


class Attention(Layer):
    """Multi-head attention, less the choice of visible keys, which `attend` makes."""

    sections: ClassVar[tuple[type[Section], ...]] = (AttentionConfig,)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.config = attention = config[AttentionConfig]
        self.heads = attention.num_heads
        self.kv_heads = attention.num_kv_heads or self.heads
        if not attention.key_size and width % self.heads:
            raise UserError(
                f"attention.num_heads={self.heads} does not divide the width, {width}. "
                "Change it or model.hidden_size, or set attention.key_size."
            )
        self.key_size = attention.key_size or width // self.heads
        self.value_size = attention.value_size or self.key_size
        if attention.rotary and self.key_size % 2:
            raise UserError(
                f"attention.rotary turns pairs of channels, and a head has {self.key_size}. "
                "Set an even attention.key_size."
            )
        # muP divides the logits by a head's width, and not by its root.
        is_standard = config.model.parametrization == "standard"
        self.query_scale = 1 if is_standard else (_USUAL_KEY_SIZE / self.key_size) ** 0.5
        self.block_sizes = (*self.block_sizes, attention.tile)
        self.w_q = self._matrix(rngs, (width, self.heads * self.key_size), ("width", "heads"))
        self.w_k = self._matrix(rngs, (width, self.kv_heads * self.key_size), ("width", "heads"))
        self.w_v = self._matrix(rngs, (width, self.kv_heads * self.value_size), ("width", "heads"))
        self.w_o = self._matrix(rngs, (self.heads * self.value_size, width), ("heads", "width"))
        if attention.qk_norm:
            norm = NormConfig(epsilon=config[NormConfig].epsilon)
            spans = (self.heads, self.kv_heads) if attention.qk_norm_scope != "head" else (1, 1)
            self.q_norm, self.k_norm = (norm.build(n * self.key_size, rngs) for n in spans)
        if attention.sink == "learned":
            self.sink = nnx.Param(jnp.zeros(self.heads))

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        q = self.queries(x_BxLxD, context.positions)
        k, v = self.keys_and_values(x_BxLxD, context.positions)
        attended, state = self.attend(q, k, v, context, state)
        stats = weight_traces(lambda v: self.attend(q, k, v, context, None)[0].values, v, context)
        return self.output(attended, x_BxLxD.dtype), state, stats

    def attend(
        self, q_BxLxHxC: Array, k_BxLxGxC: Array, v_BxLxGxC: Array, context: Context, state: State
    ) -> tuple[Attended, State]:
        raise NotImplementedError

    def attend_over(
        self, q: Array, k: Array, v: Array, span: Span, context: Context, *, dense: bool = False
    ) -> Attended:
        """Each query attends to its span of the keys, at a cost that follows the span's length."""
        run = fastest_span_attention if self.config.mode == "auto" else span_attention
        return run(q, k, v, span, *self._scoring(context), dense=dense)

    def queries(self, x_BxLxD: Array, positions: Array, by: Project = project) -> Array:
        q = by(x_BxLxD, self.w_q).reshape(*x_BxLxD.shape[:2], self.heads, -1)
        q = _normed(q, self.q_norm) if self.config.qk_norm else q
        return self._placed(q * self.query_scale, positions)

    def keys_and_values(
        self, x_BxLxD: Array, positions: Array, by: Project = project
    ) -> tuple[Array, Array]:
        shape = (*x_BxLxD.shape[:2], self.kv_heads, -1)
        k, v = (by(x_BxLxD, w).reshape(shape) for w in (self.w_k, self.w_v))
        k = _normed(k, self.k_norm) if self.config.qk_norm else k
        return self._placed(k, positions), v

    def output(self, attended: Attended, dtype: Any, by: Project = project) -> Array:
        y_BxLxHxC = attended.values
        if self.config.sink:
            sink_H = self.sink[...] if self.config.sink == "learned" else 0
            y_BxLxHxC *= jax.nn.sigmoid(attended.log_total - sink_H)[..., None]
        return by(y_BxLxHxC.astype(dtype).reshape(*y_BxLxHxC.shape[:2], -1), self.w_o)

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        """Keys and values, for `update_kv_cache`."""
        shape = (len(context.positions), max_length, self.kv_heads)
        return tuple(jnp.zeros((*shape, size), dtype) for size in (self.key_size, self.value_size))

    def keys_seen(self, length: int) -> float:
        """By one query in a document of `length`, with no allowance for the causal mask."""
        return length

    def mixing_flops(self, length: int) -> float:
        return 2 * self.keys_seen(length) * self.heads * (self.key_size + self.value_size)

    def _matrix(self, rngs: nnx.Rngs, shape: tuple[int, int], axes: tuple[str, str]) -> nnx.Param:
        return weight(rngs, shape, axes)

    def _placed(self, a_BxLxHxC: Array, positions: Array) -> Array:
        if not self.config.rotary:
            return a_BxLxHxC
        return rotate(a_BxLxHxC, positions, self.config.rotary_base)

    def _scoring(self, context: Context) -> tuple[Scoring, Array | None]:
        rate = self.config.dropout if context.train else 0.0
        key = context.random_key("dropout") if rate else None
        return Scoring(self.config.tile, self.config.softcap, rate), key


def _normed(a_BxLxHxC: Array, norm: nnx.RMSNorm | nnx.LayerNorm) -> Array:
    """Over one head or over all, whichever is as wide as the norm."""
    groups = a_BxLxHxC.reshape(*a_BxLxHxC.shape[:2], -1, norm.num_features)
    return norm(groups).reshape(a_BxLxHxC.shape).astype(a_BxLxHxC.dtype)
