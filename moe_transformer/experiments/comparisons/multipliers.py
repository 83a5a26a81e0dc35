"""How much more compute a baseline needs for a candidate's result, and how that changes with size.

Arrays are `[rungs, seeds]`. Intervals come from leaving out one seed at a time on all the rungs,
so they hold the noise of the baseline's curve as well as that of the candidate.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.stats

HOLDS_WITHIN = 1.25
"""A gain holds if ten times the compute surely changes it by less than this factor."""


class Results(NamedTuple):
    """One candidate's, with NaN on a rung that it has not finished."""

    values: np.ndarray
    costs: np.ndarray

    def logs(self, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.log(self.values[:, seeds].mean(1)), np.log(self.costs[:, seeds].mean(1))


@dataclasses.dataclass
class Factor:
    value: float
    low: float | None
    high: float | None
    """The ends of the 95% interval. One seed has none."""


def has_curve(baseline: Results, sign: int) -> bool:
    """Whether it improves from each rung to the next. `sign` is -1 if higher is better."""
    values = baseline.values.mean(1)
    values = values[~np.isnan(values)]
    return bool(len(values) > 1 and values.min() > 0 and (sign * np.diff(values) < 0).all())


def multipliers(own: Results, baseline: Results) -> list[Factor | None]:
    """For each rung."""
    return _jackknife(lambda seeds: _log_multipliers(own, baseline, seeds), own.values.shape[1])


def trend(own: Results, baseline: Results) -> Factor | None:
    """What ten times the compute does to the multiplier, by a straight line on log axes.

    Two rungs give none: a bend in the baseline's curve would pass for a trend.
    """

    def log_trend(seeds: np.ndarray) -> np.ndarray:
        gains, costs = _log_multipliers(own, baseline, seeds), own.logs(seeds)[1]
        if (known := ~np.isnan(gains)).sum() < 3:
            return np.full(1, np.nan)
        return np.polyfit(costs[known], gains[known], 1)[:1] * np.log(10)

    return _jackknife(log_trend, own.values.shape[1])[0]


def verdict(change: Factor | None) -> str:
    if change is None or change.low is None or change.high is None:
        return "cannot tell"
    if change.low > 1 or change.high < 1:
        return "grows" if change.low > 1 else "shrinks"
    return "holds" if max(change.high, 1 / change.low) < HOLDS_WITHIN else "cannot tell"


def _log_multipliers(own: Results, baseline: Results, seeds: np.ndarray) -> np.ndarray:
    (values, costs), (base_values, base_costs) = own.logs(seeds), baseline.logs(seeds)
    needed = [
        np.nan
        if np.isnan(value + base_values[rung])
        else _cost_at(value, base_values, base_costs, rung)
        for rung, value in enumerate(values)
    ]
    return np.array(needed) - costs


def _cost_at(value: float, values: np.ndarray, costs: np.ndarray, rung: int) -> float:
    """On log axes, by a parabola through the nearest three rungs, or a line if that turns back."""
    known = np.flatnonzero(~np.isnan(values))
    near = known[np.argsort(abs(known - rung), kind="stable")[:3]]
    offsets, costs = values[near] - values[rung], costs[near]
    curve = np.polynomial.Polynomial.fit(offsets, costs, len(near) - 1)
    slopes = curve.deriv()(np.append(offsets, value - values[rung]))
    if slopes.min() * slopes.max() <= 0:
        curve = np.polynomial.Polynomial.fit(offsets[:2], costs[:2], 1)
    return float(curve(value - values[rung]))


def _jackknife(logs_of: Callable[[np.ndarray], np.ndarray], count: int) -> list[Factor | None]:
    seeds = np.arange(count)
    whole = logs_of(seeds)
    if count == 1:
        return [None if np.isnan(log) else Factor(_exp(log), None, None) for log in whole]
    errors = np.std([logs_of(seeds[seeds != seed]) for seed in seeds], 0) * (count - 1) ** 0.5
    margins = errors * scipy.stats.t.ppf(0.975, count - 1)
    return [
        None if np.isnan(log + margin) else Factor(*map(_exp, (log, log - margin, log + margin)))
        for log, margin in zip(whole, margins, strict=True)
    ]


def _exp(log: float) -> float:
    return float(np.exp(np.clip(log, -99, 99)))
