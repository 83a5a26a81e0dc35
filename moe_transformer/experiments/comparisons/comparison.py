"""Each group's metric at the budgets that all of them reached, against a baseline."""

import dataclasses
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.experiments.comparisons.groups import (
    AXES,
    TITLES,
    Curve,
    by_settings,
    read_curves,
    require_comparable,
)
from moe_transformer.experiments.comparisons.intervals import margin
from moe_transformer.storage.paths import absolute, run_path

TOLERANCE = 0.02
"""A run that ends within this share of a budget is read at its end."""


@dataclasses.dataclass
class Estimate:
    values: list[float]
    """One for each seed."""
    mean: float
    margin: float | None
    """Half of the 95% interval. One seed has none."""
    is_midway: bool
    """Whether it was read before the end of the runs' schedule."""
    verdict: str = "baseline"
    """Or `better`, `worse`, `within noise` or, with one seed, `untested`."""
    difference: float | None = None
    """From the baseline's mean."""
    difference_margin: float | None = None
    seeds: list[int] = dataclasses.field(default_factory=list)
    is_paired: bool = False
    """Whether that margin is of the differences seed by seed, as when both have the same seeds."""


@dataclasses.dataclass
class Group:
    settings: dict[str, Any]
    """Those in which the groups differ."""
    runs: list[str]
    spent: dict[str, list[float]]
    """By axis: the seeds' mean at each value of `curve`."""
    curve: list[float]
    """The seeds' mean metric."""
    at_equal: dict[str, Estimate | None]
    """By axis. None if its first value came after the budget."""
    final: Estimate | None = None
    """At each run's last value, whatever that cost."""


@dataclasses.dataclass
class Comparison:
    metric: str
    budgets: dict[str, float]
    """`tokens`, `flops` and `seconds`: the most that every group reached."""
    groups: list[Group]
    """The best comes first."""
    notes: list[str]
    ranked_at: str | None = "tokens"
    """The axis at whose budget they are ranked. None if one has no value there, and so they are
    ranked by their final values."""


def compare(
    run_dirs: Iterable[str | Path],
    *,
    metric: str = "eval/loss",
    baseline: str | Path | None = None,
    maximize: bool = False,
    minimize: bool = False,
    equal: str | None = None,
) -> Comparison:
    """Of runs, sweeps, or folders of runs.

    `baseline` is a run of the group to measure the others by: by default the best dense twin, and
    else the best group. A metric whose direction is not known needs `maximize` or `minimize`.
    `equal` is the axis to rank at: by default the one that their sweep made equal, or else tokens.
    """
    if isinstance(run_dirs, str):
        raise UserError("run_dirs is a list of folders: put a single one in brackets.")
    notes: list[str] = []
    curves = read_curves(run_dirs, metric, notes)
    require_comparable(curves, metric)
    members = by_settings(curves, notes)
    axes = [axis for axis in AXES if all(axis in curve.spent for curve in curves)]
    spent = [{axis: _spent(own, axis) for axis in axes} for _, own in members]
    budgets = {axis: min(float(s[-1]) for own in spent for s in own[axis]) for axis in axes}
    groups = [_group(*pair, own, budgets) for pair, own in zip(members, spent, strict=True)]

    maximize = is_maximized(curves, metric, maximize, minimize or not (maximize or groups[1:]))
    sign, equal = -1 if maximize else 1, _equal_axis(curves, equal)
    # A run that spent more than the budget before its first evaluation has no value there.
    ranked_at = equal if all(group.at_equal[equal] for group in groups) else None
    groups.sort(key=lambda g: sign * (g.at_equal[equal] if ranked_at else g.final).mean)  # type: ignore[union-attr]
    base = _baseline(groups, baseline)
    for group in (group for group in groups if group is not base):
        for axis, own in group.at_equal.items():
            if own:
                judge(own, base.at_equal[axis], sign)
        if group.final:
            judge(group.final, base.final, sign)
    notes = [*_caveats(groups, curves, equal), *notes]
    return Comparison(metric, budgets, groups, notes, ranked_at)


def is_maximized(curves: Sequence[Curve], metric: str, maximize: bool, minimize: bool) -> bool:
    if maximize and minimize:
        raise UserError("give --maximize or --minimize, not both.")
    if maximize or minimize:
        return maximize
    stated = {curve.higher_is_better for curve in curves} - {None}
    if len(stated) != 1:
        doubt = "these runs disagree on" if stated else "nothing in these runs says"
        raise UserError(
            f"{doubt} whether a higher {metric} is better. Give --maximize or --minimize."
        )
    return bool(stated.pop())


def _equal_axis(curves: Sequence[Curve], asked: str | None) -> str:
    if asked is not None and asked not in AXES:
        raise UserError(f"--equal {asked}: use tokens, flops or seconds.")
    of_sweeps = sorted({curve.sweep.equal for curve in curves if curve.sweep.equal})
    if not asked and len(of_sweeps) > 1:
        raise UserError("one sweep had equal flops, and one equal seconds. Choose by --equal.")
    axis = asked or next(iter(of_sweeps), "tokens")
    if lacking := [curve.directory for curve in curves if axis not in curve.spent]:
        raise UserError(f"{lacking[0]} did not log its {axis}. Choose another axis by --equal.")
    return axis


def _spent(curves: Sequence[Curve], axis: str) -> list[np.ndarray]:
    """Seeds do the same work, so their times differ by the machine's noise. That is evened out."""
    each = [curve.spent[axis] for curve in curves]
    if axis != "seconds":
        return each
    pace = statistics.median(c.spent[axis][-1] / max(c.spent["tokens"][-1], 1) for c in curves)
    return [pace * curve.spent["tokens"] for curve in curves]


def _group(
    settings: dict[str, Any],
    curves: Sequence[Curve],
    spent: dict[str, list[np.ndarray]],
    budgets: dict[str, float],
) -> Group:
    def estimate(axis: str) -> Estimate | None:
        values, is_midway, reach = [], False, budgets[axis] * (1 + TOLERANCE)
        for curve, x in zip(curves, spent[axis], strict=True):
            if x[0] > reach:
                return None
            is_midway |= bool(x[-1] > reach) or not curve.is_finished
            read = np.interp(budgets[axis], x, curve.values) if x[-1] > reach else curve.values[-1]
            values.append(float(read))
        return Estimate(values, statistics.fmean(values), margin(values), is_midway, seeds=seeds)

    seeds, last = [curve.seed for curve in curves], [float(curve.values[-1]) for curve in curves]
    is_short = not all(curve.is_finished for curve in curves)
    grid = min(spent["tokens"], key=lambda tokens: tokens[-1])

    def mean(series: Sequence[np.ndarray]) -> list[float]:
        pairs = zip(spent["tokens"], series, strict=True)
        return np.mean([np.interp(grid, *pair) for pair in pairs], 0).tolist()

    return Group(
        settings,
        [str(curve.directory) for curve in curves],
        {axis: mean(own) for axis, own in spent.items()},
        mean([curve.values for curve in curves]),
        {axis: estimate(axis) for axis in budgets},
        Estimate(last, statistics.fmean(last), margin(last), is_short, seeds=seeds),
    )


def _baseline(groups: Sequence[Group], run: str | Path | None) -> Group:
    if run is None:
        return next((group for group in groups if group.settings.get("moe.dense_twin")), groups[0])
    for group in groups:
        if absolute(run_path(run)) in (absolute(run_path(own)) for own in group.runs):
            return group
    raise UserError(f"--baseline {run} is not one of the runs that are compared.")


def judge(own: Estimate, base: Estimate | None, sign: int) -> None:
    own.verdict = "untested"
    if base:
        own.difference = own.mean - base.mean
        own.difference_margin, own.is_paired = _noise(own, base), _are_paired(own, base)
    if own.difference is not None and own.difference_margin is not None:
        is_clear = abs(own.difference) > own.difference_margin
        direction = "worse" if sign * own.difference > 0 else "better"
        own.verdict = direction if is_clear else "within noise"


def _are_paired(a: Estimate, b: Estimate) -> bool:
    """A seed gives two runs the same data order, and the same values for the arrays they share."""
    return len(a.seeds) > 1 and sorted(a.seeds) == sorted(b.seeds)


def _noise(a: Estimate, b: Estimate) -> float | None:
    if not _are_paired(a, b):
        return margin(a.values, b.values)
    theirs = dict(zip(b.seeds, b.values, strict=True))
    return margin([value - theirs[seed] for seed, value in zip(a.seeds, a.values, strict=True)])


def mixed_devices(curves: Iterable[Curve]) -> Iterable[str]:
    devices = {entry.get("devices") for curve in curves for entry in curve.record.history} - {None}
    if len(devices) > 1:
        yield f"The times are from different devices: {', '.join(sorted(map(str, devices)))}."


def _caveats(groups: Sequence[Group], curves: Sequence[Curve], equal: str) -> Iterable[str]:
    best, close = groups[0].at_equal[equal], []
    for number, group in enumerate(groups[1:], 2):
        if best and (own := group.at_equal[equal]):
            noise = _noise(own, best)
            close += [str(number)] * (noise is not None and abs(own.mean - best.mean) <= noise)
    if close:
        yield f"At equal {TITLES[equal]}, row 1 is within noise of row {', '.join(close)}."
    if len(groups) > 1 and any(len(group.runs) == 1 for group in groups):
        yield "One seed cannot tell a difference from noise. Add runs with another --seed."
    for axis in AXES:
        if lacking := [str(curve.directory) for curve in curves if axis not in curve.spent]:
            yield f"There is no column for {axis}, which {lacking[0]} did not log."
    yield from mixed_devices(curves)
    for curve in (curve for curve in curves if not curve.is_finished):
        yield f"{curve.directory} has not reached the end of its schedule."
