"""The router of GShard."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Needs, Section
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.kernels import rows
from moe_transformer.routing.router import LinearRouter, Routing, of_experts


@register.section("gshard")
class GShardConfig(Section):
    second: Literal["always", "threshold", "random"] = "always"
    """When the second expert is taken: always, if its gate is above `threshold`, or in training
    with the chance gate / `threshold`."""
    threshold: Annotated[
        float, pydantic.Field(ge=0, le=0.5), Needs("second", ("threshold", "random"))
    ] = 0.2
    """A second gate is at most 0.5."""


@register.router("gshard")
class GShard(LinearRouter):
    """Two experts, whatever k is, of which the second may be left out (Lepikhin et al., 2020)."""

    sections = (GShardConfig,)
    losses: ClassVar[Mapping[str, float]] = {"first_choice": 0.01}

    def __init__(self, config: Experiment, width: int, num_experts: int, k: int, rngs: nnx.Rngs):
        if num_experts < 2:
            raise UserError("the router gshard needs at least 2 experts.")
        super().__init__(config, width, num_experts, 2, rngs)
        self.config = config[GShardConfig]

    def __call__(self, x_BxLxD: Array, context: Context) -> Routing:
        logits_BxLxE = self.logits(x_BxLxD)
        top_BxLx2, ids_BxLx2 = rows.top_k(rows.softmax(logits_BxLxE), 2)
        gates_BxLx2 = top_BxLx2 / top_BxLx2.sum(-1, keepdims=True)
        bar: Array | float = self.config.threshold if self.config.second == "threshold" else -1
        if self.config.second == "random" and context.train:
            draws_BxL = jax.random.uniform(context.random_key("second"), context.segments.shape)
            bar = self.config.threshold * draws_BxL
        second_BxL = jnp.where(gates_BxLx2[..., 1] > bar, ids_BxLx2[..., 1], -1)
        return Routing(ids_BxLx2.at[..., 1].set(second_BxL), gates_BxLx2, logits_BxLxE)

    def gates_for(self, routing: Routing, ids_BxLxK: Array) -> Array:
        """A second expert that was left out still takes its share: the best of the others."""
        first_BxL, second_BxL = jnp.unstack(ids_BxLxK, axis=-1)
        _, best_BxLx2 = rows.top_k(routing.logits, 2)
        other_BxL = jnp.where(
            best_BxLx2[..., 0] == first_BxL, best_BxLx2[..., 1], best_BxLx2[..., 0]
        )
        pair_BxLx2 = jnp.stack([first_BxL, jnp.where(second_BxL < 0, other_BxL, second_BxL)], -1)
        return jax.nn.softmax(of_experts(routing.logits, pair_BxLx2))
