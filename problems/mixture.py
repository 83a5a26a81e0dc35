"""Several problems at once, listed in a YAML file."""

import re
from typing import Annotated, Any

import pydantic

from moe_transformer import register
from moe_transformer.data import BlendProblem, MixtureProblem, Problem

from ._parts import read_parts


def _by_steps(weight: Any) -> Any:
    """Reads a step only from plain digits: 8.000 would be 8, and 08000 would hide 8000."""
    if not isinstance(weight, dict):
        return {0: weight}
    steps = set()
    for key in weight:
        if not re.fullmatch(r"[0-9]+(_[0-9]+)*", key):
            raise ValueError(f"{key} is no step. Write it in digits, such as 8000")
        if int(key) in steps:
            raise ValueError(f"the step {int(key)} is given twice")
        steps.add(int(key))
    return weight


_BySteps = Annotated[dict[int, pydantic.NonNegativeFloat], pydantic.BeforeValidator(_by_steps)]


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
