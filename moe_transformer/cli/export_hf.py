"""`moe export-hf`."""

from typing import Annotated

import typer

from moe_transformer.cli import options


def command(
    run_dir: options.RunDir,
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.")],
    step: options.Step = None,
    settings: options.Settings = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="float32, bfloat16 or float16. By default, lossless."),
    ] = None,
    shard_bytes: Annotated[
        int, typer.Option(metavar="N", help="The size above which weights go in another file.")
    ] = 5 * 10**9,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write only the LoRA adapters, for peft.")
    ] = False,
    user_dir: options.UserDir = None,
) -> None:
    """Write a run's model and tokenizer as a folder that transformers can load."""
    from moe_transformer import export_hf
    from moe_transformer.core.config import parse_assignments

    changes = parse_assignments(settings or ())
    export_hf(
        run_dir,
        out,
        step=step,
        settings=changes,
        dtype=dtype,
        shard_bytes=shard_bytes,
        adapter=adapter,
    )
