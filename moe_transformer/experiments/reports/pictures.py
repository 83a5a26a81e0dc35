"""The report's figures, each as the text of a PNG."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from moe_transformer.experiments.figures import panels

Series = tuple[Sequence[float], Sequence[Any]]
"""Steps, and the values at them."""


def lines(charts: Mapping[str, Mapping[str, Series]]) -> str | None:
    """A panel for each title that has any series."""
    charts = {title: {k: s for k, s in own.items() if len(s[0])} for title, own in charts.items()}
    if not (charts := {title: own for title, own in charts.items() if own}):
        return None
    with panels(len(charts), 3, (3.6, 2.7)) as (figure, axes):
        for panel, (title, own) in zip(axes, charts.items(), strict=True):
            for name, (steps, values) in own.items():
                panel.plot(steps, values, ".-" if len(steps) < 30 else "-", label=name, lw=1.2)
            panel.set(title=title, xlabel="step")
            if min(min(values) for _, values in own.values()) == 0:
                panel.set_ylim(bottom=0)
            if 1 < len(own) <= 10:
                panel.legend(frameon=False, fontsize=8)
        return _png(figure)


def loads(layers: Mapping[str, Series]) -> str | None:
    if not layers:
        return None
    with panels(len(layers), 3, (3.6, 2.9)) as (figure, axes):
        for panel, (layer, (steps, load_SxE)) in zip(axes, layers.items(), strict=True):
            experts = len(load_SxE[0])
            # A step's column reaches back to the step before.
            cells = [0, *steps], np.arange(experts + 1) - 0.5, np.transpose(load_SxE) * experts
            image = panel.pcolormesh(*cells, cmap="RdBu_r", vmin=0, vmax=2)
            panel.set(title=layer, xlabel="step", ylabel="expert")
            panel.locator_params(integer=True)
        figure.colorbar(image, ax=axes, label="load over an even share", extend="max")
        return _png(figure)


def matrices(
    named: Mapping[str, np.ndarray], x: str, y: str, columns: int, power: float = 1
) -> str | None:
    """Of shares. A `power` below 1 brings out the small ones."""
    from matplotlib.colors import PowerNorm

    if not named:
        return None
    norm = PowerNorm(power, 0, max(max(float(a.max()) for a in named.values()), 1e-6))
    with panels(len(named), columns, (10.8 / columns, 9.6 / columns)) as (figure, axes):
        for panel, (title, matrix) in zip(axes, named.items(), strict=True):
            image = panel.imshow(matrix, norm=norm, cmap="Blues", aspect="auto")
            panel.set(title=title, xlabel=x, ylabel=y)
            panel.locator_params(integer=True)
        figure.colorbar(image, ax=axes, shrink=min(1, columns / len(named)))
        return _png(figure)


def _png(figure: Any) -> str:
    figure.savefig(file := io.BytesIO(), format="png")
    return base64.b64encode(file.getvalue()).decode()
