"""Kimi delta attention, or KDA (Kimi Team, 2025).

The gated delta rule, S <- diag(a) S + beta k (v - k diag(a) S), with a decay a for each key channel
in place of one for each head. The decays and the output's gate come through a rank of one head.
"""

from typing import Annotated

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Affects
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.kernels.linear import project
from moe_transformer.layers.recurrent.gated_delta import GatedDelta, GatedDeltaConfig


@register.section("kda")
class KDAConfig(GatedDeltaConfig):
    chunk: Annotated[int, pydantic.Field(ge=1, le=1024), Affects.METHOD] = 16
    """As `gated_delta.chunk`. A token holds this many decays for each of its key channels."""


@register.layer("kda")
class KDA(GatedDelta):
    """Kimi delta attention: `gated_delta` in which each channel forgets at its own rate."""

    sections = (KDAConfig,)
    _section = KDAConfig

    def _add_gates(self, width: int, steps_H: Array, rngs: nnx.Rngs) -> None:
        keys, values, heads = self.key_size, self.value_size, len(steps_H)
        self.w_decay_down = weight(rngs, (width, keys), ("width", None))
        self.w_decay_up = weight(rngs, (keys, heads * keys), (None, "heads"))
        self.b_decay = nnx.Param(steps_H.repeat(keys))
        self.w_gate_down = weight(rngs, (width, values), ("width", None))
        self.w_gate_up = weight(rngs, (values, heads * values), (None, "heads"))

    def _steps(self, x_BxLxD: Array) -> Array:
        low_BxLxR = project(x_BxLxD, self.w_decay_down)
        return project(low_BxLxR, self.w_decay_up, bias=self.b_decay, dtype=jnp.float32)

    def _gate(self, x_BxLxD: Array) -> Array:
        return jax.nn.sigmoid(project(project(x_BxLxD, self.w_gate_down), self.w_gate_up))
