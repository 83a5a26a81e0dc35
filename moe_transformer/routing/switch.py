"""The router of the Switch Transformer."""

from collections.abc import Mapping
from typing import ClassVar

import jax
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Rate, Section
from moe_transformer.core.context import Context
from moe_transformer.core.registry import register
from moe_transformer.kernels import rows
from moe_transformer.routing.router import LinearRouter, Routing


@register.section("switch")
class SwitchConfig(Section):
    jitter: Rate = 0.01
    """In training, the router's copy of the input is multiplied by uniform noise this near 1."""


@register.router("switch")
class Switch(LinearRouter):
    """One expert, whatever k is, gated by its probability (Fedus et al., 2021)."""

    sections = (SwitchConfig,)
    losses: ClassVar[Mapping[str, float]] = {"balance": 0.01}

    def __init__(self, config: Experiment, width: int, num_experts: int, k: int, rngs: nnx.Rngs):
        super().__init__(config, width, num_experts, 1, rngs)
        self.jitter = config[SwitchConfig].jitter

    def __call__(self, x_BxLxD: Array, context: Context) -> Routing:
        if context.train and self.jitter:
            noise = jax.random.uniform(context.random_key("jitter"), x_BxLxD.shape, minval=-1)
            x_BxLxD = x_BxLxD * (1 + self.jitter * noise)
        logits_BxLxE = self.logits(x_BxLxD)
        gates_BxLx1, ids_BxLx1 = rows.top_k(rows.softmax(logits_BxLxE), 1)
        return Routing(ids_BxLx1, gates_BxLx1, logits_BxLxE)
