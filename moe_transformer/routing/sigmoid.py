"""Auxiliary-loss-free load balancing, as in DeepSeek-V3."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import NonNegativeFloat, PositiveFloat

from moe_transformer.core.config import Affects, Count, Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.kernels import rows
from moe_transformer.routing.groups import Groups
from moe_transformer.routing.router import Routing
from moe_transformer.routing.top_k import TopK


@register.section("sigmoid")
class SigmoidConfig(Section):
    num_groups: Count = 1
    """Into how many groups of equal size the experts are split."""
    groups_per_token: Count = 1
    """How many of them a token may use: those whose two best experts score the most."""
    bias_rate: Annotated[NonNegativeFloat, Affects.RECIPE] = 1e-3
    """By how much a step moves each bias: up for an expert below the mean load, and else down."""
    scale: PositiveFloat = 1.0
    """Multiplies the gates."""


@register.router("sigmoid")
class Sigmoid(TopK):
    """Sigmoid gates, and a bias that balances the choice and not the gate (DeepSeek, 2024)."""

    sections = (SigmoidConfig, *TopK.sections)
    losses: ClassVar[Mapping[str, float]] = {"sequence_balance": 1e-4}

    def __init__(self, config: Experiment, width: int, num_experts: int, k: int, rngs: nnx.Rngs):
        super().__init__(config, width, num_experts, k, rngs)
        self.config = own = config[SigmoidConfig]
        if self.groups.count > 1 or self.scale != 1:
            raise UserError("the router sigmoid reads sigmoid.num_groups and .scale, not top_k's.")
        self.scale = own.scale
        self.groups = Groups(own.num_groups, own.groups_per_token, judged_by=2)
        self.groups.require_fit("sigmoid", num_experts, k)
        self.bias = nnx.Variable(jnp.zeros(num_experts))
        self.step_counts = nnx.Variable(jnp.zeros(num_experts, jnp.int32))

    def scores(self, logits_BxLxE: Array) -> Array:
        return jax.nn.sigmoid(logits_BxLxE)

    def __call__(self, x_BxLxD: Array, context: Context) -> Routing:
        logits_BxLxE = self.logits(x_BxLxD)
        scores_BxLxE = self.scores(logits_BxLxE)
        biased_BxLxE = self.without_masked(scores_BxLxE + self.bias[...])
        _, ids_BxLxK = rows.top_k(self.groups.limited(biased_BxLxE), self.k)
        gates_BxLxK = self.scaled(jnp.take_along_axis(scores_BxLxE, ids_BxLxK, -1), ids_BxLxK)
        shares_BxLxE = jax.nn.softmax(jax.nn.log_sigmoid(logits_BxLxE))
        routing = Routing(ids_BxLxK, gates_BxLxK, logits_BxLxE, shares=shares_BxLxE)
        if context.train:
            counts_E = self.step_counts[...] + routing.counts(context.valid)
            nudge_E = self.config.bias_rate * jnp.sign(counts_E.mean() - counts_E)
            self.bias[...] += jnp.where(context.ends_step, nudge_E, 0)
            self.step_counts[...] = jnp.where(context.ends_step, 0, counts_E)
        return routing
