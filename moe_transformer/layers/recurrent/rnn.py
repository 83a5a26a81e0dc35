"""The recurrent layers: a cell in one or both directions, and a projection to the model's width."""

from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.kernels.linear import project
from moe_transformer.layers.layer import Layer, State, Stats
from moe_transformer.layers.recurrent.cells import (
    LSTMCell,
    LSTMConfig,
    RNNCell,
    RNNConfig,
    looped,
    recur,
)


@register.layer("rnn")
class RNN(Layer):
    """A plain recurrent network of tanh units."""

    sections: ClassVar[tuple[type[Section], ...]] = (RNNConfig,)
    section: ClassVar[type[RNNConfig]] = RNNConfig
    kind: ClassVar[type[RNNCell]] = RNNCell

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.config = config[self.section]
        self.forward = self.kind(self.config, width, rngs)
        if self.config.bidirectional:
            self.backward = self.kind(self.config, width, rngs)
            reason = "a bidirectional layer also reads from the end"
            self.breaks = dict.fromkeys(("causal", "cached_equals_full"), reason)
        outputs = self.forward.size * (1 + self.config.bidirectional)
        self.w_out = weight(rngs, (outputs, width), ("hidden", "width"))

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        h_BxLxH, last = _run(self.forward, x_BxLxD, context.segments, state)
        if self.config.bidirectional:
            back_BxLxH, _ = _run(self.backward, x_BxLxD[:, ::-1], context.segments[:, ::-1], None)
            h_BxLxH = jnp.concatenate([h_BxLxH, back_BxLxH[:, ::-1]], -1)
        y_BxLxD = project(context.dropout(h_BxLxH, self.config.dropout), self.w_out)
        return y_BxLxD, state and last, Stats()

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        return self.forward.zeros(len(context.positions))


@register.layer("lstm")
class LSTM(RNN):
    """Long short-term memory."""

    sections = (LSTMConfig,)
    section, kind = LSTMConfig, LSTMCell


def _run(cell: RNNCell, x_BxLxD: Array, segments_BxL: Array, state: State) -> tuple[Array, State]:
    by_w_h = looped(cell.w_h, x_BxLxD.dtype)

    def step(state: State, a_BxZ: Array, segments_B: Array) -> tuple[State, Array]:
        new = cell(state, a_BxZ, by_w_h(state[0]))
        return new, jnp.where(segments_B[:, None] > 0, new[0], state[0])

    return recur(step, state or cell.zeros(len(x_BxLxD)), cell.input(x_BxLxD), segments_BxL)
