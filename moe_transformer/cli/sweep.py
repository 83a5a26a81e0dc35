"""`moe sweep`."""

from typing import Annotated

import typer

from moe_transformer.cli import options
from moe_transformer.core.errors import TrainingError, UserError
from moe_transformer.distributed.gpu_flags import share_the_card


def command(
    definition: Annotated[
        str, typer.Argument(metavar="NAME_OR_YAML", help="See `moe list sweeps`. Or a wandb file.")
    ],
    out: options.Trials,
    hparams: options.Hparams = None,
    problem: options.Problem = None,
    data: options.Data = None,
    settings: options.Settings = None,
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="How many in all. By default run_cap.")
    ] = None,
    equal: Annotated[
        str | None,
        typer.Option(metavar="flops|seconds", help="Give every candidate as much, by its steps."),
    ] = None,
    budget: Annotated[
        float | None, typer.Option(help="How much. By default what the first candidate takes.")
    ] = None,
    tune_rate: Annotated[
        bool, typer.Option("--tune-rate", help="Tune each candidate's learning rate first.")
    ] = False,
    ladder: Annotated[
        int | None, typer.Option(metavar="N", help="Run every candidate at N sizes.")
    ] = None,
    scale: options.Scale = None,
    mesh: options.Mesh = None,
    wandb: options.Wandb = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Start the trials that failed again.")
    ] = False,
    for_wandb: Annotated[
        bool, typer.Option("--for-wandb", help="Only print it as a file for `wandb sweep`.")
    ] = False,
    user_dir: options.UserDir = None,
) -> None:
    """Run a sweep's trials and compare them. The same command resumes it, or adds a worker."""
    share_the_card()

    from moe_transformer import compare, compare_ladder, sweep
    from moe_transformer.core.config import parse_assignments
    from moe_transformer.experiments.comparisons.tables import as_text
    from moe_transformer.experiments.sweeps.agents import wandb_yaml
    from moe_transformer.experiments.sweeps.definition import read_definition
    from moe_transformer.experiments.sweeps.worker import pinned

    changes = parse_assignments(settings or ()) | ({} if scale is None else {"scale": scale})
    chosen = read_definition(
        definition,
        pinned(hparams, problem, data, changes),
        trials,
        equal=equal,
        budget=budget,
        tune_rate=tune_rate or None,
        ladder=ladder,
    )
    if for_wandb:
        if chosen.equal or chosen.tune_rate:
            raise UserError("wandb's agent runs no pilots, so no --equal, --tune-rate or --ladder.")
        flags = ["--out", out, *(["--mesh", mesh] if mesh else [])]
        flags += [flag for folder in user_dir or () for flag in ("--user-dir", str(folder))]
        print(wandb_yaml(chosen, flags), end="")
        return
    done = sweep(chosen.to_dict(), out, mesh=mesh, wandb=wandb, retry_failed=retry_failed)
    if all(trial.state == "failed" for trial in done):
        raise TrainingError(f"every trial failed. The first: {done[0].error}")
    if not (finished := [trial for trial in done if trial.state == "finished"]):
        return  # Other workers have the rest.
    try:
        metric = chosen.metric.name
        found = (
            compare_ladder(out, metric=metric) if chosen.ladder else compare([out], metric=metric)
        )
        print(as_text(found))
    except UserError as error:  # The sweep is done all the same.
        print(f"{len(finished)} trials finished. `moe compare` does not rank them: {error}")
