"""What the table of a comparison or of a ladder says, in any format."""

import json
from typing import Any, NamedTuple

from moe_transformer.experiments.comparisons.comparison import Comparison, Estimate
from moe_transformer.experiments.comparisons.groups import TITLES
from moe_transformer.experiments.comparisons.ladder import COSTS, Ladder
from moe_transformer.experiments.comparisons.multipliers import Factor

_VERDICTS = {
    "grows": "grows with size",
    "holds": "holds as the model grows",
    "shrinks": "shrinks with size",
    "cannot tell": "may grow or shrink: these runs cannot tell",
}


class Table(NamedTuple):
    rows: list[list[str]]
    """The first is the head."""
    notes: list[str]


def table(found: Comparison | Ladder) -> Table:
    if isinstance(found, Ladder):
        return Table(_ladder_rows(found), _ladder_notes(found))
    return Table(_cells(found), _notes(found))


def numbers(found: Comparison | Ladder) -> list[list[Any]]:
    """The same, unrounded, and with a column for each number."""
    return _ladder_numbers(found) if isinstance(found, Ladder) else _numbers(found)


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "-" if value in (None, "") else value if isinstance(value, str) else json.dumps(value)


def _cells(comparison: Comparison) -> list[list[str]]:
    budgets = [f"at {size:.3g} {TITLES[axis]}" for axis, size in comparison.budgets.items()]
    rows = [["", *comparison.groups[0].settings, "seeds", "seconds", "final", *budgets]]
    for number, group in enumerate(comparison.groups, 1):
        start = [str(number), *map(shown, group.settings.values()), str(len(group.runs))]
        seconds = f"{group.spent['seconds'][-1]:.1f}" if "seconds" in group.spent else "-"
        cells = (
            _estimate(own) if own else f"first logged at {group.spent[axis][0]:.3g}"
            for axis, own in group.at_equal.items()
        )
        rows.append([*start, seconds, _estimate(group.final) if group.final else "-", *cells])
    return rows


def _estimate(estimate: Estimate) -> str:
    def interval(mean: float, margin: float | None, sign: str = "") -> str:
        return f"{mean:{sign}.3f}" + ("" if margin is None else f" ± {margin:.3f}")

    verdict = estimate.verdict
    if estimate.difference is not None:
        verdict = f"{interval(estimate.difference, estimate.difference_margin, '+')}, {verdict}"
    return f"{interval(estimate.mean, estimate.margin)}{'†' * estimate.is_midway} ({verdict})"


def _notes(comparison: Comparison) -> list[str]:
    notes = [f"{comparison.metric}, and its difference from the baseline, with 95% intervals."]
    if len(comparison.groups) > 1:
        axis = comparison.ranked_at
        notes.append(f"The best {f'at equal {TITLES[axis]}' if axis else 'final value'} is first.")
    cells = [e for group in comparison.groups for e in (group.final, *group.at_equal.values())]
    if any(e and e.is_paired for e in cells):
        notes.append("A row that has the baseline's seeds is compared with it seed by seed.")
    if None in cells:
        notes.append("A row whose first value came after a budget needs a lower train.eval_every.")
    if any(e and e.is_midway for e in cells):
        notes.append(
            "† Read before its schedule's end. A run planned for this budget may do better."
        )
    return notes + comparison.notes


def _numbers(comparison: Comparison) -> list[list[Any]]:
    fields = "mean", "margin", "difference", "difference_margin", "verdict", "is_midway"
    columns, axes = ["final", *(f"at_equal_{a}" for a in comparison.budgets)], comparison.budgets
    rows: list[list[Any]] = [[*comparison.groups[0].settings, "seeds", *axes]]
    rows[0] += (f"{column}_{field}" for column in columns for field in fields)
    for group in comparison.groups:
        cells = (
            getattr(e, f, None) for e in (group.final, *group.at_equal.values()) for f in fields
        )
        spent = (group.spent[axis][-1] for axis in axes)
        rows.append([*group.settings.values(), len(group.runs), *spent, *cells])
    return rows


def _ladder_rows(ladder: Ladder) -> list[list[str]]:
    rows = [["scale", "", "candidate", "active", "rate", "FLOPs", "seconds", ladder.split]]
    rows[0] += (f"multiplier in {TITLES[axis]}" for axis in COSTS)
    for rung in ladder.rungs:
        for own in rung.entries:
            label, mark = ladder.candidates[own.candidate - 1].label, "†" * own.is_extrapolated
            start = [f"{rung.scale:g}", str(own.candidate), label, f"{own.params_active:,}"]
            costs = [f"{own.spent['flops']:.3g}", f"{own.spent['seconds']:.1f}"]
            gains = (own.multipliers.get(axis) for axis in COSTS)
            gains_shown = [_factor(gain) + mark if gain else "-" for gain in gains]
            rows.append(
                [*start, shown(own.learning_rate), *costs, _estimate(own.result), *gains_shown]
            )
    return rows


def _factor(own: Factor) -> str:
    interval = "" if own.low is None else f" ({own.low:.3g} to {own.high:.3g})"
    return f"{own.value:.3g}{interval}"


def _ladder_notes(ladder: Ladder) -> list[str]:
    notes = [
        f"{ladder.metric} on the {ladder.split} split, and its difference from the baseline seed "
        "by seed, with 95% intervals.",
        "A multiplier is what the baseline would take for the same result, over what this took.",
    ]
    if ladder.split == "test":
        notes.append("The order, the baseline and any rates are chosen on the validation split.")
    if any(own.is_extrapolated for rung in ladder.rungs for own in rung.entries):
        notes.append("† Beyond the baseline's results, so its curve is extrapolated.")
    for number, own in enumerate(ladder.candidates, 1):
        if own.verdict in _VERDICTS:
            rate = f" Ten times the FLOPs multiply it by {_factor(own.trend)}." if own.trend else ""
            notes.append(
                f"The multiplier of {number}, {own.label}, {_VERDICTS[own.verdict]}.{rate}"
            )
    return notes + ladder.notes


def _ladder_numbers(ladder: Ladder) -> list[list[Any]]:
    fields, ends = (
        ("mean", "margin", "difference", "difference_margin", "verdict"),
        ("value", "low", "high"),
    )
    rows: list[list[Any]] = [
        ["scale", "candidate", "params_active", "learning_rate", *COSTS, *fields]
    ]
    rows[0] += [*(f"multiplier_{a}_{end}" for a in COSTS for end in ends), "is_extrapolated"]
    for rung in ladder.rungs:
        for own in rung.entries:
            label = ladder.candidates[own.candidate - 1].label
            row = [rung.scale, label, own.params_active, own.learning_rate, *own.spent.values()]
            row += (getattr(own.result, field) for field in fields)
            row += (getattr(own.multipliers.get(a), end, None) for a in COSTS for end in ends)
            rows.append([*row, own.is_extrapolated])
    return rows
