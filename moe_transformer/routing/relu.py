"""ReMoE: a ReLU in place of the top k, kept sparse by a penalty that adapts."""

from typing import Annotated

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.registry import register
from moe_transformer.routing.balance import token_mean
from moe_transformer.routing.router import LinearRouter, Routing, of_experts


@register.section("relu")
class ReLUConfig(Section):
    penalty: pydantic.PositiveFloat = 1e-8
    """The first weight of the gates' L1 norm."""
    factor: Annotated[float, pydantic.Field(ge=1, le=10)] = 1.2
    """A step multiplies that weight by this if tokens used over k experts, and else divides it."""


@register.router("relu")
class ReLU(LinearRouter):
    """Every expert with a positive logit, gated by it: k on average (Wang et al., 2024)."""

    sections = (ReLUConfig,)

    def __init__(self, config: Experiment, width: int, num_experts: int, k: int, rngs: nnx.Rngs):
        super().__init__(config, width, num_experts, k, rngs)
        self.factor = config[ReLUConfig].factor
        self.penalty = nnx.Variable(jnp.float32(config[ReLUConfig].penalty))

    def __call__(self, x_BxLxD: Array, context: Context) -> Routing:
        gates_BxLxE = jax.nn.relu(logits_BxLxE := self.logits(x_BxLxD))
        ids_BxLxE = jnp.where(gates_BxLxE > 0, jnp.arange(self.num_experts), -1)
        used_E, penalty = token_mean(gates_BxLxE > 0, context), self.penalty[...]
        # A busy expert's gates weigh more, which balances the load too.
        norm = self.num_experts / self.k * (used_E * token_mean(gates_BxLxE, context)).sum()
        if context.train:
            sign = jnp.sign(used_E.sum() - self.k) * context.ends_step * context.valid.any()
            self.penalty[...] = (penalty * self.factor**sign).clip(1e-12, 1e6)
        losses, metrics = {"sparsity": penalty * norm}, {"penalty": penalty}
        return Routing(ids_BxLxE, gates_BxLxE, logits_BxLxE, losses=losses, metrics=metrics)

    def gates_for(self, routing: Routing, ids_BxLxK: Array) -> Array:
        return of_experts(jax.nn.relu(routing.logits), ids_BxLxK)
