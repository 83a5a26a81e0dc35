"""The settings of GRPO, which its objective, its rollouts and its rewards read."""

import re
from typing import Annotated

import pydantic

from moe_transformer.core.config import Affects, Count, Section
from moe_transformer.core.registry import register


@register.section("grpo")
class GRPOConfig(Section):
    affects_by_default = Affects.NEXT_STEPS

    reward: str = "exact"
    """What scores a completion. See `moe list rewards`."""
    answer_key: str = "answer"
    """The field of a row that `exact` compares with."""
    pattern: re.Pattern[str] | None = None
    """A regular expression: what `pattern` looks for, and by which `exact` finds the answer."""
    group_size: Annotated[int, pydantic.Field(ge=2, le=2**16), Affects.STATE] = 8
    """The completions of each prompt. `train.batch_size` counts completions."""
    max_new_tokens: Count = 64
    """The most tokens in a completion."""
    temperature: Annotated[float, pydantic.Field(ge=0.01, le=100)] = 1.0
    """That of the policy, in sampling and in the loss."""
    updates: Annotated[Count, Affects.STATE] = 1
    """The optimizer steps that are taken on each rollout."""
    clip: Annotated[float, pydantic.Field(gt=0, lt=1)] = 0.2
    """How far a token's probability may move from the rollout's, as a share, and still gain."""
    kl_weight: Annotated[pydantic.NonNegativeFloat, Affects.RECIPE] = 0.0
    """That of the divergence from step 0. At 0, no reference is run or kept."""
    replay: bool = True
    """Whether training takes the experts that sampling chose."""
