"""Zero-computation experts, as in MoE++ and LongCat-Flash."""

from flax import nnx

from moe_transformer.core.config import Count, Experiment, Section
from moe_transformer.core.registry import register
from moe_transformer.routing.top_k import TopK


@register.section("zero_experts")
class ZeroExpertsConfig(Section):
    count: Count | None = None
    """How many return their input. By default half as many as there are other experts."""


@register.router("zero_experts")
class ZeroExperts(TopK):
    """`top_k` among the experts and some more that return their input (Jin et al., 2024)."""

    sections = (ZeroExpertsConfig, *TopK.sections)

    def __init__(self, config: Experiment, width: int, num_experts: int, k: int, rngs: nnx.Rngs):
        count = config[ZeroExpertsConfig].count or max(num_experts // 2, 1)
        super().__init__(config, width, num_experts + count, k, rngs)
        self.real_share = num_experts / self.num_experts

    def expected_experts(self) -> float:
        return self.k * self.real_share
