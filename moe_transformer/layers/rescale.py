"""A learned factor on the whole stream, as after each of Gemma 4's blocks."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.context import Context
from moe_transformer.core.registry import register
from moe_transformer.layers.layer import Layer, State, Stats


@register.layer("rescale")
class Rescale(Layer):
    """Multiplies its input by one learned number, which starts at 1."""

    residual = False

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.factor = nnx.Param(jnp.ones(1))

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        return (x_BxLxD * self.factor[...]).astype(x_BxLxD.dtype), state, Stats()
