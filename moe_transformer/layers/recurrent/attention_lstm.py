"""A decoder cell that attends to the encoder at each step. A is the width of the scoring."""

from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Count, Experiment, Grows, Needs, Section
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.core.sharding import constrain
from moe_transformer.kernels.linear import project
from moe_transformer.layers.affine import Affine
from moe_transformer.layers.layer import Layer, State, Stats
from moe_transformer.layers.recurrent.cells import LSTMCell, LSTMConfig, looped, recur

_OUT = "width", "hidden"


@register.section("attention_lstm")
class AttentionLSTMConfig(Section):
    score: Literal["dot", "additive", "recurrent", "coverage"] = "additive"
    """Additive scores may also read the last attended vector, or the attention paid so far."""
    attention_size: Annotated[
        Count | None, Grows.WITH_WIDTH, Needs("score", ("additive", "recurrent", "coverage"))
    ] = None
    """The width of the additive scores. By default the model's."""


class Carry(NamedTuple):
    cell: State
    attended_BxD: Array
    coverage_BxS: Array


class Memory(NamedTuple):
    values_BxSxD: Array
    segments_BxS: Array
    keys_BxSxA: Array
    coverage_keys_BxSxA: Array | None


@register.layer("attention_lstm")
class AttentionLSTM(Layer):
    """An LSTM that is fed what it last attended to. It projects its state and that vector."""

    sections = (AttentionLSTMConfig, LSTMConfig)
    reads_memory = True

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        own, lstm = config[AttentionLSTMConfig], config[LSTMConfig]
        if lstm.bidirectional:
            raise UserError("attention_lstm runs one way: write lstm[bidirectional=true] instead.")
        self.score, self.cell = own.score, LSTMCell(lstm, width, rngs)
        size = width if own.score == "dot" else own.attention_size or width
        self.w_attended = weight(rngs, (width, 4 * self.cell.size), _OUT)
        # A dot product has no scale of its own, so its query starts small.
        std = (self.cell.size * width) ** -0.5 if own.score == "dot" else None
        self.query = Affine(rngs, self.cell.size, size, _OUT, std=std)
        self.w_out = weight(rngs, (self.cell.size + width, width), ("hidden", "width"))
        if own.score != "dot":
            self.w_keys = weight(rngs, (width, size), _OUT)
            self.w_score = weight(rngs, (size, 1), (None, None))
        if own.score == "recurrent":
            self.w_previous = weight(rngs, (width, size), _OUT)
        if own.score == "coverage":
            self.coverage = Affine(rngs, width, size, _OUT)

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        dtype = x_BxLxD.dtype
        carry, memory = state or self.init_state(context, 0, dtype)
        by_w_h, by_w_attended, by_w_query = (
            looped(w, dtype) for w in (self.cell.w_h, self.w_attended, self.query.w)
        )
        by_w_previous = looped(self.w_previous, dtype) if self.score == "recurrent" else None

        def step(carry: Carry, a_BxZ: Array, segments_B: Array) -> tuple[Carry, Array]:
            b_BxZ = by_w_h(carry.cell[0]) + by_w_attended(carry.attended_BxD)
            cell = self.cell(carry.cell, a_BxZ, b_BxZ)
            query_BxA = by_w_query(cell[0]) + self.query.b[...]
            query_BxA += by_w_previous(carry.attended_BxD) if by_w_previous else 0
            own_BxS = (memory.segments_BxS == segments_B[:, None]) & (memory.segments_BxS > 0)
            scores_BxS = self._scores(query_BxA, memory, carry.coverage_BxS)
            p_BxS = jax.nn.softmax(jnp.where(own_BxS, scores_BxS, -1e30)) * own_BxS
            attended_BxD = jnp.einsum("bs,bsd->bd", p_BxS, memory.values_BxSxD)
            new = Carry(cell, attended_BxD, carry.coverage_BxS + p_BxS)
            return new, jnp.concatenate([cell[0], attended_BxD], -1)

        # Without the checkpoint, the backward pass would keep [L, B, S, A].
        saving = jax.checkpoint(step, prevent_cse=False)
        y, carry = recur(saving, carry, self.cell.input(x_BxLxD), context.segments)
        y_BxLxD = project(context.dropout(y, self.cell.config.dropout), self.w_out)
        return y_BxLxD, state and (carry, memory), Stats()

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        """The memory is projected here, once."""
        if context.memory is None or context.memory_segments is None:
            raise UserError("attention_lstm attends to an encoder, and this stack has none.")
        segments_BxS = jnp.asarray(context.memory_segments)
        values = jnp.where(segments_BxS[..., None] > 0, context.memory, 0).astype(dtype)
        keys = values if self.score == "dot" else project(values, self.w_keys)
        more = self.coverage(values) if self.score == "coverage" else None
        memory = jax.tree.map(
            lambda a: constrain(a, "batch", *[None] * (a.ndim - 1)),
            Memory(values, segments_BxS, keys, more),
        )
        batch, slots, width = values.shape
        zeros = jnp.zeros((batch, width)), jnp.zeros((batch, slots))
        return Carry(self.cell.zeros(batch), *zeros), memory

    def mixing_flops(self, length: int) -> float:
        return 2 * length * (self.query.w.shape[1] + self.w_out.shape[1])

    def _scores(self, query_BxA: Array, memory: Memory, coverage_BxS: Array) -> Array:
        if self.score == "dot":
            return jnp.einsum("ba,bsa->bs", query_BxA, memory.keys_BxSxA)
        sum_BxSxA = memory.keys_BxSxA + query_BxA[:, None]
        if memory.coverage_keys_BxSxA is not None:
            sum_BxSxA += coverage_BxS[..., None] * memory.coverage_keys_BxSxA
        return project(jnp.tanh(sum_BxSxA).astype(float), self.w_score, precision="highest")[..., 0]
