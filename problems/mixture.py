"""Several problems at once, listed in a YAML file."""

from typing import Annotated, Any

import pydantic

from moe_transformer import register
from moe_transformer.data import BlendProblem, MixtureProblem, Problem

from ._parts import read_parts

_BySteps = Annotated[
    dict[pydantic.NonNegativeInt, pydantic.NonNegativeFloat],
    pydantic.BeforeValidator(lambda weight: weight if isinstance(weight, dict) else {0: weight}),
]


@register.problem
class Mixture(MixtureProblem):
    """The problems that the YAML file --data names, each with its data, weight and settings."""

    def parts(self) -> dict[str, tuple[Problem, float]]:
        return read_parts(self, "mixture", pydantic.PositiveFloat)


@register.problem
class Blend(BlendProblem):
    """The sources that the YAML file --data names, mixed by weight within every batch."""

    def parts(self) -> dict[str, tuple[Problem, Any]]:
        return read_parts(self, "blend", _BySteps)
