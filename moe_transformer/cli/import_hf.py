"""`moe import-hf`."""

from typing import Annotated

import typer

from moe_transformer.cli import options


def command(
    source: Annotated[
        str, typer.Argument(metavar="NAME_OR_FOLDER", help="A model's folder, or its Hub name.")
    ],
    run_dir: options.RunDir,
    revision: Annotated[
        str | None, typer.Option(metavar="NAME", help="A branch, tag or commit on the Hub.")
    ] = None,
    user_dir: options.UserDir = None,
) -> None:
    """Make a run of a Hugging Face model. `moe list families` has the kinds."""
    from moe_transformer import import_hf

    import_hf(source, run_dir, revision=revision)
