"""One parameter of a sweep, as wandb spells it, and its value at a quantile."""

import bisect
import itertools
import math
import statistics
from collections.abc import Callable
from typing import Annotated, Any, Self

import pydantic

from moe_transformer.core.errors import suggest

_CHOICES = ("constant", "categorical", "categorical_w_probabilities")
_Quantile = Callable[[Any, float], float]


def _uniform(p: Any, u: float) -> float:
    return p.min + u * (p.max - p.min)


def _normal(p: Any, u: float) -> float:
    return statistics.NormalDist(p.mu, p.sigma).inv_cdf(u)


def _geometric(p: Any, u: float) -> float:
    return p.min * (p.max / p.min) ** u


_QUANTILES: dict[str, _Quantile] = {
    "uniform": _uniform,
    "log_uniform": lambda p, u: math.exp(_uniform(p, u)),
    "log_uniform_values": _geometric,
    "normal": _normal,
    "log_normal": lambda p, u: math.exp(_normal(p, u)),
}
_ROUNDED = tuple(f"q_{name}" for name in _QUANTILES)
_QUANTILES |= {
    "int_uniform": lambda p, u: int(p.min) + math.floor(u * (p.max - p.min + 1)),
    "inv_log_uniform": lambda p, u: math.exp(-_uniform(p, u)),
    "inv_log_uniform_values": _geometric,
}


class Parameter(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    value: Any = None
    values: Annotated[list[Any], pydantic.Field(min_length=1)] | None = None
    probabilities: list[pydantic.NonNegativeFloat] | None = None
    distribution: str | None = None
    min: pydantic.StrictInt | float | None = None
    max: pydantic.StrictInt | float | None = None
    mu: float = 0.0
    sigma: pydantic.PositiveFloat = 1.0
    q: pydantic.PositiveFloat = 1.0

    @property
    def kind(self) -> str:
        if self.distribution:
            return self.distribution
        if self.values or "value" in self.model_fields_set:
            return "categorical"
        is_whole = isinstance(self.min, int) and isinstance(self.max, int)
        return "int_uniform" if is_whole else "uniform"

    def choices(self) -> Any:
        """Every value that it can take, as a sequence, or None if they cannot be listed."""
        if self.kind in _CHOICES:
            return self.values or [self.value]
        if self.kind == "int_uniform":
            return range(int(self.min or 0), int(self.max or 0) + 1)
        return None

    def allows(self, value: Any) -> bool:
        """Whether it is one of the choices or, for a range, a number."""
        return value in self.choices() if self.kind in _CHOICES else isinstance(value, int | float)

    @property
    def is_unordered(self) -> bool:
        return self.kind in _CHOICES and not self.probabilities

    def at(self, u: float) -> Any:
        """The value at the quantile `u`, which lies strictly between 0 and 1."""
        if self.kind in _CHOICES:
            bounds = [*itertools.accumulate(self.probabilities or [1] * len(self.choices()))]
            return self.choices()[bisect.bisect(bounds, u * bounds[-1])]
        if self.kind not in _ROUNDED:
            return _QUANTILES[self.kind](self, u)
        value = self.q * round(_QUANTILES[self.kind.removeprefix("q_")](self, u) / self.q)
        return int(value) if self.q.is_integer() else round(value, 12)

    @pydantic.model_validator(mode="after")
    def _is_whole(self) -> Self:
        given, kind = self.model_fields_set - {"distribution"}, self.kind
        if kind not in (kinds := (*_CHOICES, *_QUANTILES, *_ROUNDED)):
            raise ValueError(f"{kind} is not a distribution. {suggest(kind, kinds)}")
        needed: set[str] = set() if "normal" in kind else {"min", "max"}
        allowed = (needed or {"mu", "sigma"}) | ({"q"} if kind in _ROUNDED else set())
        if kind in _CHOICES:
            needed = {"values"} if self.values else {"value"}
            allowed = needed | {"probabilities"}
        if needed - given:
            raise ValueError("give value, values, or both min and max.")
        if unused := given - allowed:
            raise ValueError(f"a {kind} parameter takes no {min(unused)}.")
        shares = self.probabilities
        if shares is not None and (len(shares) != len(self.choices()) or not any(shares)):
            raise ValueError("give one probability for each value, and not all 0.")
        low, high = self.min, self.max
        if "min" in needed and (low is None or high is None or low > high):
            raise ValueError(f"min is {low} and max is {high}: use numbers, the lower first.")
        if kind.endswith("_values") and (low or 0) <= 0:
            raise ValueError(f"{kind} needs a min above 0.")
        try:
            self.at(1e-9), self.at(1 - 1e-9)
        except OverflowError:
            raise ValueError(f"{kind} takes logarithms, and these are too large.") from None
        return self
