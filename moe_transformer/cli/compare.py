"""`moe compare`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from moe_transformer.cli import options
from moe_transformer.core.errors import UserError


def command(
    run_dirs: Annotated[
        list[str], typer.Argument(metavar="DIR...", help="Runs, sweeps, or folders of runs.")
    ],
    metric: Annotated[
        str, typer.Option(metavar="KEY", help="A key of metrics.jsonl.")
    ] = "eval/loss",
    baseline: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="A run to measure by. By default the dense twin or best."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the curves, as .png, .svg or .pdf.")
    ] = None,
    maximize: Annotated[bool, typer.Option("--maximize", help="Higher is better.")] = False,
    minimize: Annotated[bool, typer.Option("--minimize", help="Lower is better.")] = False,
    equal: Annotated[
        str | None,
        typer.Option(
            metavar="tokens|flops|seconds",
            help="Where to rank. By default at their sweep's --equal, or else at equal tokens.",
        ),
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: options.Json = False,
    user_dir: options.UserDir = None,
) -> None:
    """Compare runs at equal tokens, FLOPs and time, with confidence intervals over their seeds."""
    if markdown + as_csv + as_json > 1:
        raise UserError("give one of --markdown, --csv and --json, not both.")

    from moe_transformer import compare
    from moe_transformer.experiments.comparisons import plots, tables

    comparison = compare(
        run_dirs,
        metric=metric,
        baseline=baseline,
        maximize=maximize,
        minimize=minimize,
        equal=equal,
    )
    if plot:
        plots.plot(comparison, plot)
    if as_json:
        print(json.dumps(dataclasses.asdict(comparison)))
    elif as_csv:
        print(tables.as_csv(comparison))
    else:
        print(tables.as_markdown(comparison) if markdown else tables.as_text(comparison))
