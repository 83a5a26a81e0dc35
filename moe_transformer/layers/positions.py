"""Ways to tell a model where a token stands."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.core.config import Count, Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.layers.layer import Layer, State, Stats


@register.layer("timing")
class Timing(Layer):
    """Adds sines and cosines of the position, at wavelengths from 2π to 10,000 · 2π."""

    residual = False

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        places_BxLxR, width = self.places(context), x_BxLxD.shape[-1]
        axes = places_BxLxR.shape[-1]
        if width < 2 * axes:
            raise UserError(f"a timing signal needs model.hidden_size of {2 * axes} or more.")
        frequencies = np.geomspace(1, 1e-4, width // (2 * axes), dtype=np.float32)
        angles = places_BxLxR[..., None] * frequencies
        waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
        left_over = (0, 0), (0, 0), (0, width % (2 * axes))
        signal_BxLxD = jnp.pad(waves.reshape(*angles.shape[:2], -1), left_over)
        return x_BxLxD + signal_BxLxD.astype(x_BxLxD.dtype), state, Stats()

    def places(self, context: Context) -> Array:
        return context.positions[..., None]


@register.layer("timing_nd")
class TimingND(Timing):
    """Adds `timing` for each axis of an image, in a share of the channels. Text has one axis."""

    reads_coordinates = True

    def places(self, context: Context) -> Array:
        return super().places(context) if context.coordinates is None else context.coordinates


@register.section("pos_emb")
class PosEmbConfig(Section):
    max_length: Count = 1024
    """How many positions have a vector. `train.seq_len` may not exceed it."""


@register.layer("pos_emb")
class PosEmb(Layer):
    """Adds a learned vector for each position."""

    sections = (PosEmbConfig,)
    residual = False

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        max_length = config[PosEmbConfig].max_length
        if config.train.seq_len > max_length:
            raise UserError(
                f"train.seq_len={config.train.seq_len} is above pos_emb.max_length={max_length}."
            )
        self.table = weight(rngs, (max_length, width), (None, "width"), std=0.5, lookup=True)

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        return x_BxLxD + self.table[...][context.positions].astype(x_BxLxD.dtype), state, Stats()
