"""An attention layer composes a projection, a position encoding and a pattern."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import weight
from moe_transformer.core.weights import Slice, sliced
from moe_transformer.kernels.attention import Attended, Scoring, Span, span_attention
from moe_transformer.kernels.attention.spans import fastest_span_attention
from moe_transformer.kernels.linear import project
from moe_transformer.layers.attention.heads import Encode, Heads, Project
from moe_transformer.layers.attention.rope import RoPE
from moe_transformer.layers.attention.settings import AttentionConfig
from moe_transformer.layers.attention.traces import weight_traces
from moe_transformer.layers.layer import Layer, State, Stats

MAX_LOGIT = "max_logit"
_USUAL_KEY_SIZE = 32
_SHARPNESS = 1024
"""A largest logit is then too high by at most ln(keys) over this."""


class Attention(Layer):
    """Attention, less its pattern: a subclass's `attend` says which keys a query sees."""

    sections: ClassVar[tuple[type[Section], ...]] = (AttentionConfig,)
    _projection_kind: ClassVar[type[Heads]] = Heads
    w_q: nnx.Param

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.config = attention = config[AttentionConfig]
        self._projection = own = self._projection_kind.of(config, width)
        self._position_encoding = RoPE(attention, own.rotary_size)
        self.heads, self.kv_heads = own.heads, own.kv_heads
        self.key_size, self.value_size = own.key_size, own.value_size
        if attention.qk_clip and type(self).__call__ is not Attention.__call__:
            raise UserError(f"{type(self).__name__} has no attention.qk_clip.")
        # The kernels divide the logits by the root of a head's width, and muP by that width.
        is_standard = config.model.parametrization == "standard"
        self.query_scale = 1 if is_standard else (_USUAL_KEY_SIZE / self.key_size) ** 0.5
        if attention.scale:
            self.query_scale = attention.scale * self.key_size**0.5
        self.block_sizes = (*self.block_sizes, attention.tile)
        matrix = functools.partial(self._matrix, rngs)
        for name, value in own.weights(config, width, matrix, rngs).items():
            setattr(self, name, value)
        if attention.sink == "learned":
            self.sink = nnx.Param(jnp.zeros(self.heads))
        if attention.gate:
            self.w_gate = matrix((width, self.heads * self.value_size), ("width", "heads"))

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        attended, state, stats = self._mix(x_BxLxD, context, state)
        return self.output(self.gated(attended, x_BxLxD), x_BxLxD.dtype), state, stats

    def attend(
        self, q_BxLxHxC: Array, k_BxLxGxC: Array, v_BxLxGxC: Array, context: Context, state: State
    ) -> tuple[Attended, State]:
        raise NotImplementedError

    def attend_over(
        self,
        q: Array,
        k: Array | Slice,
        v: Array | Slice,
        span: Span,
        context: Context,
        *,
        dense: bool = False,
    ) -> Attended:
        """Each query attends to its span of the keys, at a cost that follows the span's length."""
        if self.config.mode == "auto":
            return fastest_span_attention(q, k, v, span, *self._scoring(context), dense=dense)
        return span_attention(q, sliced(k), sliced(v), span, *self._scoring(context), dense=dense)

    def queries(self, x_BxLxD: Array, positions: Array, by: Project = project) -> Array:
        return self._projection.queries(self, x_BxLxD, self._encode(positions), by)

    def keys_and_values(
        self, x_BxLxD: Array, positions: Array, by: Project = project
    ) -> tuple[Array, Array]:
        return self._projection.keys_and_values(self, x_BxLxD, self._encode(positions), by)

    def gated(self, attended: Attended, x_BxLxD: Array, by: Project = project) -> Attended:
        """Under `attention.gate`. It goes before `output`."""
        if not self.config.gate:
            return attended
        logits_BxLxHxC = by(x_BxLxD, self.w_gate).reshape(attended.values.shape).astype(float)
        return attended._replace(values=attended.values * jax.nn.sigmoid(logits_BxLxHxC))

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

    def _mix(self, x_BxLxD: Array, context: Context, state: State) -> tuple[Attended, State, Stats]:
        q = self.queries(x_BxLxD, context.positions)
        k, v = self.keys_and_values(x_BxLxD, context.positions)
        attended, state = self.attend(q, k, v, context, state)
        stats = weight_traces(lambda v: self.attend(q, k, v, context, None)[0].values, v, context)
        if self.config.qk_clip and (context.train or context.loss_weights):  # In any step.
            stats |= Stats(maxima={MAX_LOGIT: self._max_logits(q, k, context)})
        return attended, state, stats

    def _max_logits(self, q: Array, k: Array, context: Context) -> Array:
        """[H], from the log-sum-exp of sharpened logits, so that any pattern gives it."""
        q, k = jax.lax.stop_gradient((_SHARPNESS * q, k))
        plain = context.replace(train=False, trace="attention")
        totals_BxLxH = self.attend(q, k, k[..., :1], plain, None)[0].log_total
        return totals_BxLxH.max((0, 1), initial=0, where=context.valid[..., None]) / _SHARPNESS

    def _matrix(self, rngs: nnx.Rngs, shape: tuple[int, int], axes: tuple[str, str]) -> nnx.Param:
        return weight(rngs, shape, axes)

    def _encode(self, positions: Array) -> Encode:
        return functools.partial(self._position_encoding, positions_BxL=positions)

    def _scoring(self, context: Context) -> tuple[Scoring, Array | None]:
        rate = self.config.dropout if context.train else 0.0
        key = context.random_key("dropout") if rate else None
        return Scoring(self.config.tile, self.config.softcap, rate), key
