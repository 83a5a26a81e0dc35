"""`moe report`."""

import json
from typing import Annotated, Any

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
    as_json: Annotated[bool, typer.Option("--json", help="Print its numbers instead.")] = False,
    user_dir: options.UserDir = None,
) -> None:
    """Write one HTML page on a run: its curves, its experts' load and tokens, and its attention."""
    from moe_transformer.experiments import report, report_numbers

    run = load_runs(run_dir, None, step, settings, mesh)
    asked: Any = {"split": split, "problem": problem, "data": data}
    page = report(run, out, **asked) if out or not as_json else None
    print(json.dumps(report_numbers(run, **asked)) if as_json else page)
