"""A comparison as a picture."""

import collections
from pathlib import Path

from moe_transformer.core.errors import UserError
from moe_transformer.experiments.comparisons.comparison import Comparison, Group
from moe_transformer.experiments.comparisons.groups import TITLES
from moe_transformer.experiments.comparisons.tables import printable, shown
from moe_transformer.experiments.figures import panels

MAX_CURVES = 10


def plot(comparison: Comparison, path: Path) -> None:
    """The best groups' curves against each axis, with their intervals at its budget."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {path}: end the name in .png, .svg or .pdf.")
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
        path.parent.mkdir(parents=True, exist_ok=True)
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
