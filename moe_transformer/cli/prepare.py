"""`moe prepare`."""

import json
import os
from typing import Annotated

import typer

from moe_transformer.cli import options
from moe_transformer.core.allocator import give_threads_arenas


def command(
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder for the shards.")],
    data: options.Data = None,
    problem: Annotated[str, typer.Option(metavar="NAME", help="How to read --data.")] = "text_file",
    hparams: options.Hparams = None,
    settings: options.Settings = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="How many cores to use. By default all.")
    ] = None,
    shard: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Do share I of N, from 0, as in a Slurm array."),
    ] = None,
    as_json: options.Json = False,
    user_dir: options.UserDir = None,
) -> None:
    """Tokenise a corpus once, for --problem tokens. The same command resumes it.

    The tokenizer is that of --hparams, or as in --set data.tokenizer=hf:openai-community/gpt2.
    """
    give_threads_arenas()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its own pool would ignore --workers.
    from moe_transformer import prepare
    from moe_transformer.core import config as configs

    base = configs.hparams(hparams) if hparams else configs.Experiment()
    config = base.override(configs.parse_assignments(settings or ()))
    manifest = prepare(data, out, problem=problem, config=config, workers=workers, shard=shard)
    if as_json:
        print(json.dumps(manifest))
    elif manifest:
        for split, tokens in manifest["tokens"].items():
            print(f"{split:12}{tokens:,} tokens in {manifest['documents'][split]:,} documents")
        print(f"{'tokenizer':12}{manifest['tokenizer']}, of {manifest['vocab_size']:,} ids")
