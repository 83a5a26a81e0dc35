"""Routing in which the experts choose."""

from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Count, Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.registry import register
from moe_transformer.kernels import rows
from moe_transformer.routing.documents import document_length, document_rank
from moe_transformer.routing.router import LinearRouter, Routing


@register.section("expert_choice")
class ExpertChoiceConfig(Section):
    max_experts: Count | None = None
    """The most experts that a token keeps, best first. Buffers grow with it. By default all."""


@register.router("expert_choice")
class ExpertChoice(LinearRouter):
    """Each expert takes the share k / E of a document that suits it best (Zhou et al., 2022)."""

    sections = (ExpertChoiceConfig,)
    tokens_choose = False
    breaks: Mapping[str, str] = dict.fromkeys(
        ("causal", "cached_equals_full"), "an expert ranks all the tokens of a document"
    )

    def __init__(self, config: Experiment, width: int, num_experts: int, k: int, rngs: nnx.Rngs):
        super().__init__(config, width, num_experts, k, rngs)
        self.slots = min(config[ExpertChoiceConfig].max_experts or num_experts, num_experts)

    def __call__(self, x_BxLxD: Array, context: Context) -> Routing:
        logits_BxLxE = self.logits(x_BxLxD)
        p_BxLxE = rows.softmax(logits_BxLxE)
        quota_BxLx1 = -(-document_length(context)[..., None] * self.k // self.num_experts)
        taken_BxLxE = document_rank(p_BxLxE, context) < quota_BxLx1
        top_BxLxK, ids_BxLxK = rows.top_k(jnp.where(taken_BxLxE, p_BxLxE, -1), self.slots)
        return Routing(jnp.where(top_BxLxK < 0, -1, ids_BxLxK), top_BxLxK.clip(0), logits_BxLxE)
