"""A comparison or a ladder as a picture."""

import collections
from pathlib import Path
from typing import Any

from moe_transformer.core.errors import UserError
from moe_transformer.experiments.comparisons.cells import shown
from moe_transformer.experiments.comparisons.comparison import Comparison, Group
from moe_transformer.experiments.comparisons.groups import TITLES
from moe_transformer.experiments.comparisons.ladder import COSTS, Entry, Ladder
from moe_transformer.experiments.comparisons.tables import printable
from moe_transformer.experiments.figures import panels

MAX_CURVES = 10
_MARKERS = "osD^v<>"


def plot(found: Comparison | Ladder, path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {path}: end the name in .png, .svg or .pdf.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(found, Ladder):
        _plot_ladder(found, path)
    else:
        _plot_curves(found, path)


def _plot_ladder(ladder: Ladder, path: Path) -> None:
    """The result against each cost, and the multiplier in FLOPs against the size."""
    from matplotlib import ticker

    with panels(3, 3, (2.8, 2.7 + 0.06 * len(ladder.candidates))) as (figure, (*by_cost, gains)):
        handles = []
        for index, own in enumerate(ladder.candidates):
            entries = [e for rung in ladder.rungs for e in rung.entries if e.candidate == index + 1]
            style: Any = {"c": f"C{index}", "marker": _MARKERS[index % len(_MARKERS)], "ms": 4}
            style |= {"linewidth": 1, "capsize": 2}
            for panel, axis in zip(by_cost, COSTS, strict=True):
                costs, means = [e.spent[axis] for e in entries], [e.result.mean for e in entries]
                line = panel.errorbar(
                    costs, means, [e.result.margin or 0 for e in entries], **style
                )
            handles.append(line)
            if own.verdict != "baseline":
                _plot_gains(gains, [e for e in entries if e.multipliers.get("flops")], style)
        gains.axhline(1, color="grey", linestyle=":", linewidth=1)
        by_cost[0].set(
            xlabel="Training FLOPs", ylabel=printable(f"{ladder.metric} ({ladder.split})")
        )
        by_cost[1].set(xlabel="Training seconds")
        gains.set(xlabel="Active parameters", ylabel="Compute multiplier, in FLOPs")
        for panel in (*by_cost, gains):
            panel.set(xscale="log", yscale="log")
            for scale in (panel.xaxis, panel.yaxis):
                low, high = scale.get_view_interval()
                is_narrow = high < 4 * low
                subs = (1,) if high > 40 * low else (1, 2, 5)
                scale.set_major_locator(
                    ticker.MaxNLocator(4) if is_narrow else ticker.LogLocator(subs=subs)
                )
                scale.set_major_formatter(
                    lambda value, _: f"{value:.3g}".replace("e+0", "e").replace("+", "")
                )
                scale.set_minor_formatter(ticker.NullFormatter())
        labels = [printable(own.label) for own in ladder.candidates]
        columns = max(120 // (8 + max(map(len, labels))), 1)
        legend = figure.legend(
            handles, ["-"] * len(labels), loc="outside lower center", frameon=False, ncols=columns
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)  # Given to the legend, one that starts with _ would be dropped.
        figure.savefig(path, bbox_inches="tight", dpi=200)


def _plot_gains(panel: Any, entries: list[Entry], style: dict[str, Any]) -> None:
    gains: list[Any] = [entry.multipliers["flops"] for entry in entries]
    below = [gain.value - (gain.low or gain.value) for gain in gains]
    above = [(gain.high or gain.value) - gain.value for gain in gains]
    sizes = [entry.params_active for entry in entries]
    panel.errorbar(sizes, [gain.value for gain in gains], [below, above], **style)


def _plot_curves(comparison: Comparison, path: Path) -> None:
    """The best groups' curves against each axis, with their intervals at its budget."""
    groups, count = comparison.groups[:MAX_CURVES], len(comparison.budgets)
    with panels(count, count, (3.6, 3.6 + 0.2 * len(groups)), sharey=True) as (figure, axes):
        for panel, (axis, budget) in zip(axes, comparison.budgets.items(), strict=True):
            for number, group in enumerate(groups):
                label, colour = (
                    f"{number + 1}. {printable(_label(group, comparison))}",
                    f"C{number}",
                )
                # The first values are far off, and would squeeze the rest together.
                late = slice(len(group.curve) // 4, None)
                panel.plot(group.spent[axis][late], group.curve[late], ".-", c=colour, label=label)
                if estimate := group.at_equal[axis]:
                    panel.errorbar(budget, estimate.mean, estimate.margin, c=colour, capsize=3)
            panel.axvline(budget, color="grey", linestyle=":", linewidth=1)
            panel.set_xlabel(TITLES[axis])
        axes[0].set_ylabel(comparison.metric)
        legend = axes[0].get_legend_handles_labels()
        figure.legend(*legend, loc="outside lower center", frameon=False)
        figure.savefig(path, bbox_inches="tight")


def _label(group: Group, comparison: Comparison) -> str:
    """Without the values that most groups have, if that leaves any."""
    pairs = collections.Counter(
        f"{key}={shown(value)}"
        for other in comparison.groups
        for key, value in other.settings.items()
    )
    own = [f"{key}={shown(value)}" for key, value in group.settings.items()]
    return ", ".join([p for p in own if 2 * pairs[p] <= len(comparison.groups)] or own)[:70]
