"""Recurrent cells, and the loop that runs one over a row. H is a cell's width, and Z its gates'."""

from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Affects, Count, Grows, Rate, Section
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.core.sharding import constrain
from moe_transformer.kernels.linear import project
from moe_transformer.layers.affine import Affine
from moe_transformer.layers.layer import State


@register.section("rnn")
class RNNConfig(Section):
    hidden_size: Annotated[Count | None, Grows.WITH_WIDTH] = None
    """The width of the cell. By default the model's."""
    bidirectional: bool = False
    """Whether a second cell reads each document from its end. A causal stack refuses it."""
    dropout: Annotated[Rate, Affects.RECIPE] = 0.0
    """Dropout on the cell's outputs."""


@register.section("lstm")
class LSTMConfig(RNNConfig):
    forget_bias: float = 1.0
    """Added to the forget gate's logit."""
    layer_norm: bool = False
    """Whether the logits of the four gates are normalised, as one vector."""
    multiplicative: bool = False
    """Multiplicative integration (Wu et al., 2016) of the input and the state."""


class RNNCell(nnx.Module):
    """h = tanh(x · w + b + h · w_h). Its state is a tuple of float32 arrays, with h first."""

    gates, arrays = 1, 1

    def __init__(self, config: Any, width: int, rngs: nnx.Rngs):
        self.config, self.size = config, config.hidden_size or width
        self.input = Affine(rngs, width, self.gates * self.size, ("width", "hidden"))
        self.w_h = weight(rngs, (self.size, self.gates * self.size), ("width", "hidden"))

    def zeros(self, batch: int) -> State:
        return (jnp.zeros((batch, self.size)),) * self.arrays

    def __call__(self, state: State, a_BxZ: Array, b_BxZ: Array) -> State:
        """`a` comes from the input, and `b` from the state."""
        return (jnp.tanh(a_BxZ + b_BxZ),)


class LSTMCell(RNNCell):
    """The gates are in the order input, forget, output, candidate. The state is (h, c)."""

    gates, arrays = 4, 2

    def __init__(self, config: LSTMConfig, width: int, rngs: nnx.Rngs):
        super().__init__(config, width, rngs)
        gates = 4 * self.size
        if config.multiplicative:
            self.alpha, self.beta_h, self.beta_x = (nnx.Param(jnp.ones(gates)) for _ in range(3))
            self.b_h, self.bias = (nnx.Param(jnp.zeros(gates)) for _ in range(2))
        if config.layer_norm:
            self.norm = nnx.LayerNorm(gates, epsilon=1e-4, use_fast_variance=False, rngs=rngs)

    def __call__(self, state: State, a_BxZ: Array, b_BxZ: Array) -> State:
        z_BxZ = a_BxZ + b_BxZ
        if self.config.multiplicative:
            b_BxZ += self.b_h[...]
            z_BxZ = (self.alpha[...] * a_BxZ + self.beta_h[...]) * b_BxZ
            z_BxZ += self.beta_x[...] * a_BxZ + self.bias[...]
        i, f, o, g = jnp.split(self.norm(z_BxZ) if self.config.layer_norm else z_BxZ, 4, -1)
        c_BxH = jax.nn.sigmoid(f + self.config.forget_bias) * state[1]
        c_BxH += jax.nn.sigmoid(i) * jnp.tanh(g)
        return jax.nn.sigmoid(o) * jnp.tanh(c_BxH), c_BxH


def looped(w: nnx.Param, dtype: Any) -> Callable[[Array], Array]:
    """The float32 product with `w` in a loop. It is gathered before the loop, not at each step."""
    whole = constrain(w[...].astype(dtype), None, None)
    return lambda a: project(a.astype(dtype), whole, dtype=jnp.float32)


def recur(
    step: Callable[[State, Array, Array], tuple[State, Array]],
    start: State,
    a_BxLxZ: Array,
    segments_BxL: Array,
) -> tuple[Array, State]:
    """Runs `state, y = step(state, a, segments)` along each row, and returns each y.

    The state is held at padding, and is zero again where one document follows another.
    """

    def where(mask_B: Array, a: Array | int, b: Array) -> Array:
        return jnp.where(mask_B.reshape(-1, *[1] * (b.ndim - 1)), a, b)

    def advance(state: State, inputs: Any) -> tuple[State, Array]:
        a_BxZ, segments_B, resets_B = inputs
        state = jax.tree.map(lambda s: where(resets_B, 0, s), state)
        new, y = step(state, a_BxZ.astype(jnp.float32), segments_B)
        return jax.tree.map(lambda n, s: where(segments_B > 0, n, s), new, state), y

    segments_BxL = jnp.asarray(segments_BxL)
    resets_BxL = (jnp.diff(segments_BxL, prepend=segments_BxL[:, :1]) != 0) & (segments_BxL > 0)
    inputs = [
        constrain(a.swapaxes(0, 1), None, "batch", *[None] * (a.ndim - 2))
        for a in (a_BxLxZ, segments_BxL, resets_BxL)
    ]
    state, y_LxBxH = jax.lax.scan(advance, start, inputs)
    return y_LxBxH.swapaxes(0, 1).astype(a_BxLxZ.dtype), state
