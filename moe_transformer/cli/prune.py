"""`moe prune`."""

import json
from typing import Annotated

import typer

from moe_transformer.cli import options
from moe_transformer.cli.loading import load_runs


def command(
    run_dir: options.RunDir,
    out: options.NewRun,
    keep: Annotated[int, typer.Option(metavar="N", help="The experts that each layer keeps.")],
    by: Annotated[
        str, typer.Option(metavar="frequency|saliency", help="What makes an expert the best.")
    ] = "frequency",
    table: Annotated[
        bool, typer.Option(help="Whether to show the loss at several counts, which is slow.")
    ] = True,
    problem: options.Problem = None,
    data: options.Data = None,
    step: options.Step = None,
    settings: options.Settings = None,
    mesh: options.Mesh = None,
    as_json: options.Json = False,
    user_dir: options.UserDir = None,
) -> None:
    """Make a run of each layer's best experts, and show the loss against the number kept."""
    from moe_transformer import prune

    run = load_runs(run_dir, None, step, settings, mesh)
    found = prune(run, out, keep=keep, by=by, problem=problem, data=data, table=table)
    if as_json:
        print(json.dumps(found))
        return
    if table:
        print(f"{'experts':>7}  {by:>9}  {'random':>9}")
    for row in found["losses"]:
        print(f"{row['experts']:7}  {row[by]:9.4f}  {row['random']:9.4f}")
