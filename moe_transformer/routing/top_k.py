"""The softmax router of most current models."""

from collections.abc import Mapping
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import PositiveFloat

from moe_transformer.core.config import Count, Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.registry import register
from moe_transformer.kernels import rows
from moe_transformer.routing.groups import Groups
from moe_transformer.routing.router import LinearRouter, Routing, of_experts


@register.section("top_k")
class TopKConfig(Section):
    normalize: bool = True
    """Scale a token's gates to sum to 1. Not in a run trained at k = 1: its gate must vary."""
    bias: bool = False
    """Whether the logits have a learned bias."""
    num_groups: Count = 1
    """Into how many groups of equal size the experts are split. `sigmoid` has its own."""
    groups_per_token: Count = 1
    """How many of them a token may use: those with the most probable experts."""
    scale: PositiveFloat = 1.0
    """Multiplies the gates."""
    expert_scales: bool = False
    """Whether each expert has a learned factor on its gate, too."""


@register.router("top_k")
class TopK(LinearRouter):
    """The k most probable experts under a softmax, each gated by its probability."""

    sections: ClassVar[tuple[type[Section], ...]] = (TopKConfig,)
    losses: ClassVar[Mapping[str, float]] = {"balance": 0.01, "z": 0.001}

    def __init__(self, config: Experiment, width: int, num_experts: int, k: int, rngs: nnx.Rngs):
        super().__init__(config, width, num_experts, k, rngs)
        own = config[TopKConfig]
        self.normalize, self.scale = own.normalize, own.scale
        self.groups = Groups(own.num_groups, own.groups_per_token, judged_by=1)
        self.groups.require_fit("top_k", num_experts, k)
        if own.bias:
            self.b_logits = nnx.Param(jnp.zeros(num_experts))
        if own.expert_scales:
            self.expert_scales = nnx.Param(jnp.ones(num_experts))
        # Saved with the weights, so that evaluating at another k keeps the gates' trained scale.
        self.trained_k = nnx.Variable(jnp.float32(k))

    def __call__(self, x_BxLxD: Array, context: Context) -> Routing:
        logits_BxLxE = self.logits(x_BxLxD)
        gates_BxLxK, ids_BxLxK = rows.top_k(self.groups.limited(self.scores(logits_BxLxE)), self.k)
        return Routing(ids_BxLxK, self.scaled(gates_BxLxK, ids_BxLxK), logits_BxLxE)

    def logits(self, x_BxLxD: Array) -> Array:
        logits_BxLxE = super().logits(x_BxLxD)
        return logits_BxLxE + self.b_logits[...] if hasattr(self, "b_logits") else logits_BxLxE

    def scores(self, logits_BxLxE: Array) -> Array:
        """What the gates are made from."""
        return rows.softmax(logits_BxLxE)

    def gates_for(self, routing: Routing, ids_BxLxK: Array) -> Array:
        return self.scaled(of_experts(self.scores(routing.logits), ids_BxLxK), ids_BxLxK)

    def has_constant_gates(self, trained_k: float) -> bool:
        return self.k == 1 and self.normalize and trained_k > 1

    def scaled(self, gates_BxLxK: Array, ids_BxLxK: Array) -> Array:
        factors = self.expert_scales[...][ids_BxLxK] if hasattr(self, "expert_scales") else 1
        return self.scale * factors * self.normalized(gates_BxLxK)

    def normalized(self, gates_BxLxK: Array) -> Array:
        if not self.normalize:
            return gates_BxLxK
        totals_BxLx1 = gates_BxLxK.sum(-1, keepdims=True).clip(1e-12)
        return gates_BxLxK / jnp.where(self.trained_k[...] > 1, totals_BxLx1, 1)
