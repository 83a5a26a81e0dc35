"""The softmax router of most current models."""

from collections.abc import Mapping
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.config import Experiment, Section
from moe_transformer.context import Context
from moe_transformer.kernels import rows
from moe_transformer.registry import register
from moe_transformer.routing.router import LinearRouter, Routing


@register.section("top_k")
class TopKConfig(Section):
    normalize: bool = True
    """Scale a token's gates to sum to 1. Not in a run trained at k = 1: its gate must vary."""


@register.router("top_k")
class TopK(LinearRouter):
    """The k most probable experts under a softmax, each gated by its probability."""

    sections: ClassVar[tuple[type[Section], ...]] = (TopKConfig,)
    losses: ClassVar[Mapping[str, float]] = {"balance": 0.01, "z": 0.001}

    def __init__(self, config: Experiment, width: int, num_experts: int, k: int, rngs: nnx.Rngs):
        super().__init__(config, width, num_experts, k, rngs)
        self.normalize = config[TopKConfig].normalize
        # Saved with the weights, so that evaluating at another k keeps the gates' trained scale.
        self.trained_k = nnx.Variable(jnp.float32(k))

    def __call__(self, x_BxLxD: Array, context: Context) -> Routing:
        logits_BxLxE = self.logits(x_BxLxD)
        gates_BxLxK, ids_BxLxK = rows.top_k(rows.softmax(logits_BxLxE), self.k)
        return Routing(ids_BxLxK, self.normalized(gates_BxLxK), logits_BxLxE)

    def has_constant_gates(self, trained_k: float) -> bool:
        return self.k == 1 and self.normalize and trained_k > 1

    def normalized(self, gates_BxLxK: Array) -> Array:
        if not self.normalize:
            return gates_BxLxK
        totals_BxLx1 = gates_BxLxK.sum(-1, keepdims=True).clip(1e-12)
        return gates_BxLxK / jnp.where(self.trained_k[...] > 1, totals_BxLx1, 1)
