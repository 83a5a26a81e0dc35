"""`moe quantize`."""

from typing import Annotated

import typer

from moe_transformer.cli import options


def command(
    run_dir: options.RunDir,
    out: options.NewRun,
    bits: Annotated[int, typer.Option(metavar="8|4", help="Of each weight in the layers.")],
    step: options.Step = None,
    user_dir: options.UserDir = None,
) -> None:
    """Make a run whose matrices are 8-bit or 4-bit integers."""
    from moe_transformer import quantize

    quantize(run_dir, out, bits=bits, step=step)
