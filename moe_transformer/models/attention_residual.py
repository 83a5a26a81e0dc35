"""Attention residuals (Kimi Team, 2026), in the form that sums groups of blocks.

A token keeps its embedding and the summed outputs of each group, v. A block reads the mean of those
so far under softmax(q . norm(v)), where q is its own vector, and adds its output to its group's.
"""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Count, Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.registry import register
from moe_transformer.kernels.streams import inverse_rms, mix_streams
from moe_transformer.layers.norms import NormConfig
from moe_transformer.models.residual import Place, Residual, Stream


@register.section("attention_residual")
class AttentionResidualConfig(Section):
    groups: Count = 8
    """The most sums that a token keeps. With as many as the stack has blocks, each is apart."""


@register.residual("attention")
class AttentionResidual(Residual):
    """Each block reads a learned mean of the embedding and the outputs of earlier blocks."""

    sections = (AttentionResidualConfig,)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs, place: Place):
        self.group_size = math.ceil(place.blocks / config[AttentionResidualConfig].groups)
        self.groups = math.ceil(place.blocks / self.group_size)
        self.epsilon = config[NormConfig].epsilon
        self.query = nnx.Param(jnp.zeros(width))

    def start(self, x_BxLxD: Array) -> Stream:
        """The sums, and how many blocks have written to them."""
        return (x_BxLxD, *[jnp.zeros_like(x_BxLxD)] * self.groups), jnp.int32(0)

    def read(self, stream: Stream, context: Context) -> Array:
        sums, written = stream
        scores = [
            (v * self.query[...]).sum(-1, keepdims=True) * inverse_rms(v, self.epsilon)
            for v in sums
        ]
        has_begun_N = (jnp.arange(len(sums)) - 1) * self.group_size < written
        weights_BxLxN = jax.nn.softmax(jnp.concatenate(scores, -1), where=has_begun_N)
        return mix_streams(weights_BxLxN[:, :, None], *(v[:, :, None] for v in sums))[:, :, 0]

    def write(self, stream: Stream, y_BxLxD: Array, context: Context) -> Stream:
        (embedding, *sums), written = stream
        group = written // self.group_size
        sums = [jnp.where(group == i, v + y_BxLxD, v) for i, v in enumerate(sums)]
        return (embedding, *sums), written + 1
