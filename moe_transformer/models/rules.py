"""Settings for some of a model's arrays, chosen by regular expressions on their paths."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, TypeVar

import pydantic
from flax.core import FrozenDict
from pydantic import NonNegativeFloat

from moe_transformer.core.config import Affects, Experiment, Needs, Section, name_in
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.registry import register
from moe_transformer.core.weights import FORMATS, PACKED

_V = TypeVar("_V")


def _is_mapping(rule: Any, info: pydantic.ValidationInfo) -> Any:
    if not isinstance(rule, Mapping):
        raise ValueError(f"a rule is written rules.{info.field_name}.PATTERN=VALUE.")
    for pattern in rule:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern} is not a regular expression: {error}.") from None
    return rule


def _known_format(name: str) -> str:
    if name not in FORMATS:
        raise ValueError(f"it is not a storage format. {suggest(name, FORMATS)}")
    return name


Rule = Annotated[
    Mapping[str, _V],
    pydantic.BeforeValidator(_is_mapping),
    pydantic.AfterValidator(lambda rule: FrozenDict(rule)),
    pydantic.PlainSerializer(dict),
]
_NONE: Any = FrozenDict()


@register.section("rules")
class RulesConfig(Section):
    """Each is written `rules.NAME.PATTERN=VALUE`. The last pattern found in a path wins."""

    affects_by_default = Affects.NEXT_STEPS

    freeze: Rule[bool] = _NONE
    """Whether a parameter stays as it is."""
    learning_rate: Rule[NonNegativeFloat] = _NONE
    """A multiplier of the rate."""
    weight_decay: Rule[NonNegativeFloat] = _NONE
    """In place of `train.weight_decay`, for vectors too."""
    l1: Rule[NonNegativeFloat] = _NONE
    """The weight of Σ |w| in the objective."""
    l2: Rule[NonNegativeFloat] = _NONE
    """The weight of Σ w² / 2 in the objective."""
    noise: Rule[NonNegativeFloat] = _NONE
    """The deviation of normal noise that each training micro-batch adds to the parameter."""
    dtype: Rule[Annotated[str, pydantic.AfterValidator(_known_format)]] = _NONE
    """How it is stored: float32, bfloat16, whose steps take stochastic rounding, or one of the
    packed formats int8, int4 and mxfp4, which cannot train."""
    init: Rule[Annotated[str, name_in(register.initializer)]] = _NONE
    """In place of `init.kind`, for a matrix."""
    warm_start: Rule[str] = _NONE
    """The run that a new run's array comes from: DIR, DIR@STEP, or none."""
    rename: Annotated[Rule[str], Needs("warm_start")] = _NONE
    """Turns a path into that of the warm start's source, as `re.sub` does."""

    def values(self, name: str, paths: Collection[str]) -> dict[str, Any]:
        """What the rule `name` says, for each path that it speaks of."""
        rule = getattr(self, name)
        return {path: rule[pattern] for path, pattern in self.patterns(name, paths).items()}

    def value(self, name: str, path: str) -> Any:
        """What the rule `name` says of one path, or None."""
        said = [value for pattern, value in getattr(self, name).items() if re.search(pattern, path)]
        return said[-1] if said else None

    def patterns(self, name: str, paths: Collection[str]) -> dict[str, str]:
        winners: dict[str, str] = {}
        for pattern in getattr(self, name):
            if not (found := [path for path in paths if re.search(pattern, path)]):
                raise UserError(
                    f"the pattern of rules.{name}.{pattern} matches nothing that this rule applies "
                    f"to. {suggest(pattern, paths)} `moe show --paths` lists the arrays, and "
                    f"--set 'rules.{name}={{}}' clears the rule."
                )
            winners |= dict.fromkeys(found, pattern)
        return winners


def unquantized(config: Experiment) -> Experiment:
    """Returns `config` without the rules that pack matrices."""
    formats = config[RulesConfig].dtype
    kept = {pattern: name for pattern, name in formats.items() if name not in PACKED.values()}
    return (
        config if len(kept) == len(formats) else config.override({"rules.dtype": json.dumps(kept)})
    )
