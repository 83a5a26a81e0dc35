"""Manifold-constrained hyper-connections, or mHC (Xie et al., 2025), as in DeepSeek-V4.

A token has N streams X. A block reads r X, and leaves M^T X + w^T y. The weights follow from the
token: r = sigmoid(.), w = 2 sigmoid(.), and M is made doubly stochastic, so no stream can grow.
"""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.parameters import as_weight, weight
from moe_transformer.core.registry import register
from moe_transformer.kernels.streams import FLOOR, Reading, mix_streams, read_streams, sinkhorn
from moe_transformer.layers.norms import NormConfig
from moe_transformer.models.residual import Place, Residual, Stream


@register.section("hyper")
class HyperConfig(Section):
    streams: Annotated[int, pydantic.Field(ge=2, le=8)] = 4
    """For each token. Activations between blocks grow by this factor."""
    iterations: Annotated[int, pydantic.Field(ge=1, le=100)] = 20
    """Of Sinkhorn's, which make the mixing of the streams doubly stochastic."""


@register.residual
class Hyper(Residual):
    """Hyper-connections: several streams, which each block reads, mixes and writes by weights."""

    sections = (HyperConfig,)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs, place: Place):
        self.config, self.epsilon = config[HyperConfig], config[NormConfig].epsilon
        n = self.config.streams
        # It starts near `add`: it writes to each stream, and mostly keeps each. The blocks mostly
        # read the streams in turn, or these would get the same gradients and stay alike.
        is_read_N = (jnp.arange(n) == place.block % n) | (not place.writes)
        biases = [jnp.where(is_read_N, 1.0, -2.0).astype(jnp.float32)]
        biases += [jnp.zeros(n), 2 * jnp.eye(n).ravel()] if place.writes else []
        self.w_mix = weight(rngs, (n * width, sum(map(len, biases))), (None, None))
        self.b_mix = nnx.Param(jnp.concatenate(biases))
        self.scales = nnx.Param(jnp.full(len(biases), 0.01))

    def start(self, x_BxLxD: Array) -> Stream:
        return x_BxLxD[:, :, None].repeat(self.config.streams, 2)

    def prepare(self, stream: Stream, context: Context) -> Reading:
        n, scales = self.config.streams, self.scales[...]
        scales_M = scales.repeat(np.array([n, n, n * n][: len(scales)]))
        return read_streams(
            stream, as_weight(self.w_mix).merged() * scales_M, self.b_mix[...], self.epsilon
        )

    def read(self, stream: Reading, context: Context) -> Array:
        return stream.x_D

    def write(self, stream: Reading, y_BxLxD: Array, context: Context) -> Stream:
        n = self.config.streams
        _, writes_BxLxN, mixes = jnp.split(stream.logits_M, [n, 2 * n], -1)
        m_BxLxNxN = sinkhorn(mixes.reshape(*writes_BxLxN.shape, n), self.config.iterations, FLOOR)
        weights = jnp.concatenate([m_BxLxNxN.mT, 2 * jax.nn.sigmoid(writes_BxLxN)[..., None]], -1)
        return mix_streams(weights, stream.streams_NxD, y_BxLxD[:, :, None])
