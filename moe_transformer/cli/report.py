"""`moe report`."""

from typing import Annotated

import typer

from moe_transformer.cli import options
from moe_transformer.cli.loading import load_runs


def command(
    run_dir: options.RunDir,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="By default report.html in the run.")
    ] = None,
    split: options.Split = "validation",
    problem: options.Problem = None,
    data: options.Data = None,
    step: options.Step = None,
    settings: options.Settings = None,
    mesh: options.Mesh = None,
    user_dir: options.UserDir = None,
) -> None:
    """Write one HTML page on a run: its curves, its experts' load and tokens, and its attention."""
    from moe_transformer import report

    run = load_runs(run_dir, None, step, settings, mesh)
    print(report(run, out, split=split, problem=problem, data=data))
