"""An attention layer composes a projection, a position encoding and a pattern."""

import functools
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
from moe_transformer.layers.attention.heads import Encode, Heads, Project
from moe_transformer.layers.attention.rope import RoPE
from moe_transformer.layers.attention.settings import AttentionConfig
from moe_transformer.layers.attention.traces import weight_traces
from moe_transformer.layers.layer import Layer, State, Stats
from moe_transformer.linear import project
from moe_transformer.parameters import weight

_USUAL_KEY_SIZE = 32


class Attention(Layer):
    """Attention, less its pattern: a subclass's `attend` says which keys a query sees."""

    sections: ClassVar[tuple[type[Section], ...]] = (AttentionConfig,)
    w_q: nnx.Param

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.config = attention = config[AttentionConfig]
        self._projection = own = Heads.of(config, width)
        self._position_encoding = RoPE(attention.rotary_base if attention.rotary else None)
        self.heads, self.kv_heads = own.heads, own.kv_heads
        self.key_size, self.value_size = own.key_size, own.value_size
        if attention.rotary and self.key_size % 2:
            raise UserError(
                f"attention.rotary turns pairs of channels, and a head has {self.key_size}. "
                "Set an even attention.key_size."
            )
        # muP divides the logits by a head's width, and not by its root.
        is_standard = config.model.parametrization == "standard"
        self.query_scale = 1 if is_standard else (_USUAL_KEY_SIZE / self.key_size) ** 0.5
        self.block_sizes = (*self.block_sizes, attention.tile)
        matrix = functools.partial(self._matrix, rngs)
        for name, value in own.weights(config, width, matrix, rngs).items():
            setattr(self, name, value)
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
        return self._projection.queries(self, x_BxLxD, self._encode(positions), by)

    def keys_and_values(
        self, x_BxLxD: Array, positions: Array, by: Project = project
    ) -> tuple[Array, Array]:
        return self._projection.keys_and_values(self, x_BxLxD, self._encode(positions), by)

    def output(self, attended: Attended, dtype: Any, by: Project = project) -> Array:
        y_BxLxHxC = attended.values
        if self.config.sink:
            sink_H = self.sink[...] if self.config.sink == "learned" else 0
            y_BxLxHxC *= jax.nn.sigmoid(attended.log_total - sink_H)[..., None]
        return self._projection.output(self, y_BxLxHxC.astype(dtype), by)

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        """The projection's KV cache, for `update_kv_cache`."""
        return self._projection.empty_kv_cache(len(context.positions), max_length, dtype)

    def keys_seen(self, length: int) -> float:
        """By one query in a document of `length`, with no allowance for the causal mask."""
        return length

    def mixing_flops(self, length: int) -> float:
        return 2 * self.keys_seen(length) * self.heads * (self.key_size + self.value_size)

    def _matrix(self, rngs: nnx.Rngs, shape: tuple[int, int], axes: tuple[str, str]) -> nnx.Param:
        return weight(rngs, shape, axes)

    def _encode(self, positions: Array) -> Encode:
        return functools.partial(self._position_encoding, positions_BxL=positions)

    def _scoring(self, context: Context) -> tuple[Scoring, Array | None]:
        rate = self.config.dropout if context.train else 0.0
        key = context.random_key("dropout") if rate else None
        return Scoring(self.config.tile, self.config.softcap, rate), key
