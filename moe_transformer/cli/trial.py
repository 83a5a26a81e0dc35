"""`moe trial`."""

from typing import Annotated

import typer

from moe_transformer.cli import options
from moe_transformer.distributed.gpu_flags import share_the_card


def command(
    values: Annotated[str, typer.Argument(metavar="JSON", help="The agent's ${args_json}.")],
    out: options.Trials,
    mesh: options.Mesh = None,
    user_dir: options.UserDir = None,
) -> None:
    """Train one trial for `wandb agent`. See `moe sweep --for-wandb`."""
    share_the_card()

    from moe_transformer.experiments.sweeps.agents import run_trial

    run_trial(values, out, mesh)
