"""`moe decode`."""

import contextlib
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from moe_transformer import cluster
from moe_transformer.cli import options
from moe_transformer.errors import UserError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def command(
    run_dir: options.RunDir,
    prompt: Annotated[str | None, typer.Option(help="The text to continue.")] = None,
    from_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A prompt a line. - is standard input.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(help="The most tokens to add.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 1.0,
    top_k: Annotated[int | None, typer.Option(help="Sample from the k likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Sample from the likeliest tokens that add up to p.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same samples.")] = 0,
    batch_size: Annotated[int, typer.Option(help="Prompts to decode at once.")] = 16,
    step: options.Step = None,
    settings: options.Settings = None,
    mesh: options.Mesh = None,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
    as_json: options.Json = False,
    user_dir: options.UserDir = None,
) -> None:
    """Continue a prompt, the lines of a file or of standard input, or what you type."""
    if prompt is not None and from_file is not None:
        raise UserError("give --prompt or --from-file, not both.")
    cluster.join(coordinator, processes, process_id)

    from moe_transformer import load
    from moe_transformer.config import parse_assignments
    from moe_transformer.decoding import stream

    prompts: Iterable[str]
    with cluster.together():
        if not cluster.is_leader():
            prompts = []
        elif prompt is not None:
            prompts = [prompt]
        elif from_file and from_file != Path("-"):
            prompts = _lines(from_file, str(from_file))
        elif sys.stdin.isatty():
            prompts, batch_size = _typed(), 1
        else:
            prompts = _lines(sys.stdin.buffer, "standard input")
    run = load(run_dir, step=step, settings=parse_assignments(settings or ()), mesh=mesh)
    for given, text in stream(
        run,
        cluster.each_from_leader(prompts),
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        batch_size=cluster.from_leader(batch_size),
    ):
        output = json.dumps({"prompt": given, "text": text}) if as_json else given + text
        if sys.stdout.isatty():  # A sample must not steer the terminal.
            output = _CONTROLS.sub(lambda match: repr(match[0])[1:-1], output)
        if cluster.is_leader():
            print(output, flush=True)


def _lines(source: Path | BinaryIO, name: str) -> Iterator[str]:
    """Reads the first line at once, so that a bad file shows before the model is loaded."""
    from moe_transformer.data import read_lines

    lines = read_lines(source)
    if (first := next(lines, None)) is None:
        raise UserError(f"{name} is empty: it has no prompt.")
    return itertools.chain([first], lines)


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing and history)

    print("Type a prompt. Ctrl-D ends.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "")
