"""`moe chat`."""

import functools
import json
import sys
from typing import Annotated

import typer

from moe_transformer.cli import options, values
from moe_transformer.cli.loading import load_runs
from moe_transformer.core.errors import UserError
from moe_transformer.distributed import cluster
from moe_transformer.distributed.gpu_flags import share_the_card


def command(
    run_dir: options.RunDir,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="In a reply. By default 512.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="By default 0, greedy, or 1 with top-k or top-p.")
    ] = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    stop: options.Stop = None,
    seed: options.Seed = 0,
    step: options.Step = None,
    settings: options.Settings = None,
    mesh: options.Mesh = None,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
    as_json: options.Json = False,
    user_dir: options.UserDir = None,
) -> None:
    """Talk to a run: each line that you type, or of standard input, is a turn."""
    share_the_card()
    cluster.join(coordinator, processes, process_id)

    from moe_transformer.decoding import Chat

    run, failures = load_runs(run_dir, None, step, settings, mesh), values.Failures()
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    chat = Chat(run, system, max_new_tokens=max_new_tokens, stop=stop or (), **sampling)
    show = functools.partial(values.show, end="") if cluster.is_leader() else lambda _: None
    lines = values.typed() if sys.stdin.isatty() else values.lines(values.STANDARD_INPUT)
    for line in filter(str.strip, cluster.each_from_leader(lines)):
        try:
            reply = chat.say(line, None if as_json else show)
        except UserError as error:
            failures.note(error)
            reply = ""
        show(json.dumps({"prompt": line, "text": reply}) + "\n" if as_json else "\n")
    failures.require_none()
