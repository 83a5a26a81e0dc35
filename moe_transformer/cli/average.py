"""`moe average`."""

from typing import Annotated

import typer

from moe_transformer.cli import options


def command(
    run_dir: options.RunDir,
    out: options.NewRun,
    step: Annotated[list[int] | None, typer.Option(help="A checkpoint. Repeatable.")] = None,
    last: Annotated[int | None, typer.Option(metavar="N", help="The newest N instead.")] = None,
    user_dir: options.UserDir = None,
) -> None:
    """Make a run whose weights are the mean of some checkpoints, by default of all."""
    from moe_transformer import average

    average(run_dir, out, steps=step or (), last=last)
