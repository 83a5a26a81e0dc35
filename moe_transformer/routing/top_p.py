"""Top-p routing: a token of which the router is less sure gets more experts."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Count, Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.registry import register
from moe_transformer.kernels import rows
from moe_transformer.routing.balance import token_mean
from moe_transformer.routing.router import LinearRouter, Routing

# A sum of float32 probabilities that is exactly p can come out this share below it.
_ROUNDING = 1e-5


def in_nucleus(sorted_probabilities: Array, p: Array | float) -> Array:
    """Marks the fewest of the probabilities, in falling order on the last axis, that reach `p`."""
    before = sorted_probabilities.cumsum(-1) - sorted_probabilities
    return (before < p * (1 - _ROUNDING)) | (p >= 1)


@register.section("top_p")
class TopPConfig(Section):
    p: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.4
    """The probability that a token's experts must add up to."""
    max_experts: Count | None = None
    """The most that a token gets. Buffers grow with it. By default all."""
    entropy_weight: pydantic.NonNegativeFloat = 1e-4
    """That of a loss on the router's entropy, which keeps it from taking ever more experts."""


@register.router("top_p")
class TopP(LinearRouter):
    """The fewest experts whose probabilities reach p, gated by them (Huang et al., 2024)."""

    sections = (TopPConfig,)
    losses: ClassVar[Mapping[str, float]] = {"balance": 0.01}

    def __init__(self, config: Experiment, width: int, num_experts: int, k: int, rngs: nnx.Rngs):
        super().__init__(config, width, num_experts, k, rngs)
        self.config = config[TopPConfig]

    def __call__(self, x_BxLxD: Array, context: Context) -> Routing:
        own, p_BxLxE = self.config, rows.softmax(logits_BxLxE := self.logits(x_BxLxD))
        top_BxLxK, ids_BxLxK = rows.top_k(p_BxLxE, min(own.max_experts or 2**31, self.num_experts))
        ids_BxLxK = jnp.where(in_nucleus(top_BxLxK, own.p), ids_BxLxK, -1)
        entropy = token_mean(-(p_BxLxE * jax.nn.log_softmax(logits_BxLxE)).sum(-1), context)
        losses = {"entropy": own.entropy_weight * entropy}
        return Routing(ids_BxLxK, top_BxLxK, logits_BxLxE, losses=losses)
