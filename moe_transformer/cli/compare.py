"""`moe compare`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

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
    latex: Annotated[bool, typer.Option("--latex", help="Print a LaTeX table.")] = False,
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="N=TEXT", help="Name a ladder's candidate N, or its metric. Repeatable."
        ),
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: options.Json = False,
    user_dir: options.UserDir = None,
) -> None:
    """Compare runs at equal tokens, FLOPs and time, with confidence intervals over their seeds.

    Of a ladder, it gives each rung's compute multipliers, and says whether they hold.
    """
    if markdown + latex + as_csv + as_json > 1:
        raise UserError("give one of --markdown, --latex, --csv and --json, not both.")

    from moe_transformer import compare, compare_ladder
    from moe_transformer.core.config import parse_assignments
    from moe_transformer.experiments.comparisons import plots, tables
    from moe_transformer.experiments.comparisons.ladder import is_ladder, relabelled

    asked: Any = {
        "metric": metric,
        "baseline": baseline,
        "maximize": maximize,
        "minimize": minimize,
    }
    found: Any
    if len(run_dirs) == 1 and is_ladder(run_dirs[0]):
        if equal:
            raise UserError("a ladder is compared at its own budgets, so it takes no --equal.")
        found = relabelled(compare_ladder(run_dirs[0], **asked), parse_assignments(label or ()))
    elif label:
        raise UserError("--label is for the folder of one sweep with --ladder.")
    else:
        found = compare(run_dirs, equal=equal, **asked)
    if plot:
        plots.plot(found, plot)
    if as_json:
        print(json.dumps(dataclasses.asdict(found)))
    else:
        chosen = {tables.as_csv: as_csv, tables.as_markdown: markdown, tables.as_latex: latex}
        print(next((form for form, is_so in chosen.items() if is_so), tables.as_text)(found))
