"""`moe scaling`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from moe_transformer.cli import options


def command(
    run_dirs: Annotated[
        list[str], typer.Argument(metavar="DIR...", help="Runs, sweeps, or folders of runs.")
    ],
    metric: Annotated[str, typer.Option(metavar="KEY", help="A loss.")] = "eval/loss",
    by: Annotated[
        str, typer.Option(metavar="KEY", help="The setting whose values are the methods.")
    ] = "moe.router",
    baseline: Annotated[
        str | None, typer.Option(metavar="VALUE", help="The method to measure by, or else dense.")
    ] = None,
    budget: Annotated[
        float | None, typer.Option(help="Training FLOPs to split. By default the largest run's.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the fit, as .png, .svg or .pdf.")
    ] = None,
    as_json: options.Json = False,
    user_dir: options.UserDir = None,
) -> None:
    """Fit the loss against active parameters, tokens and experts, with 95% intervals."""
    from moe_transformer import scaling
    from moe_transformer.experiments.comparisons.tables import printable

    found = scaling(run_dirs, metric=metric, by=by, baseline=baseline, budget=budget, plot=plot)
    if as_json:
        print(json.dumps(found))
        return
    size = "(N^alpha X^gamma)" if "gamma" in found["coefficients"] else "N^alpha"
    lines = [f"{metric} = floor + A / {size} + B / D^beta, over {found['runs']} runs"]
    lines += _estimates(found["coefficients"])
    for name, own in found["methods"].items():
        lines += ["", f"{name}, with X = {own.pop('experts')}, at {found['budget']:.3g} FLOPs"]
        lines += _estimates(own)
    lines += ["", "compute_multiplier is what the first method needs for the same loss, over that."]
    if held := found["held_out"]:
        lines.append(
            "Held out: {run} has {actual:.4f}, and the rest predict {predicted:.4f}.".format(**held)
        )
    print("\n".join(map(printable, lines + found["notes"])))


def _estimates(named: dict[str, dict[str, float]]) -> list[str]:
    return [
        "  {:20}{value:<11.4g}{low:.4g} to {high:.4g}".format(n, **own) for n, own in named.items()
    ]
