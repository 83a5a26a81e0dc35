"""A comparison as text."""

import csv
import io
import json
import re
from typing import Any

from moe_transformer.experiments.comparisons.comparison import Comparison, Estimate
from moe_transformer.experiments.comparisons.groups import TITLES


def as_text(comparison: Comparison) -> str:
    rows = [[printable(cell) for cell in row] for row in _cells(comparison)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, "", *map(printable, _notes(comparison))])


def as_markdown(comparison: Comparison) -> str:
    head, *rows = ([_escaped(cell) for cell in row] for row in _cells(comparison))
    lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)]
    return "\n".join([*lines, "", *(f"- {_escaped(note)}" for note in _notes(comparison))])


def as_csv(comparison: Comparison) -> str:
    """A row for each group. Numbers are whole, and no text can be taken for a formula."""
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
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        [*map(_inert, row)] for row in rows
    )
    return text.getvalue().removesuffix("\n")


def _inert(value: Any) -> Any:
    if not isinstance(value, str):
        return json.dumps(value) if isinstance(value, list | dict) else value
    return f"'{printable(value)}" if value.lstrip()[:1] in tuple("=+-@") else printable(value)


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


def printable(text: str) -> str:
    """A setting or a path must not steer the terminal, or break a row."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", printable(text))
