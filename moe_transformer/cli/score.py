"""`moe score`."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from moe_transformer.cli import options, values
from moe_transformer.cli.loading import load_runs
from moe_transformer.core.errors import UserError
from moe_transformer.distributed import cluster


def command(
    run_dir: options.RunDir,
    prompt: options.Prompt = None,
    from_file: options.FromFile = None,
    target: Annotated[str | None, typer.Option(help="What to score after the prompt.")] = None,
    targets: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A target a line. - is standard input.")
    ] = None,
    task: options.Task = None,
    batch_size: options.BatchSize = 16,
    ensemble: options.Ensemble = None,
    step: options.Step = None,
    settings: options.Settings = None,
    mesh: options.Mesh = None,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
    as_json: options.Json = False,
    user_dir: options.UserDir = None,
) -> None:
    """Print the log-probability of each given target, in nats, and its number of tokens.

    One --prompt serves every target, and --from-file has a line for each. With no target given,
    --from-file is JSON Lines of prompt and target, which may hold line breaks.
    """
    if prompt is not None and from_file is not None:
        raise UserError("give --prompt or --from-file, not both.")
    has_pairs = from_file is not None and target is None and targets is None
    if (target is None) == (targets is None) and not has_pairs:
        raise UserError("give exactly one of --target and --targets.")
    if from_file == targets == values.STANDARD_INPUT:
        raise UserError("only one of --from-file and --targets can be standard input.")
    cluster.join(coordinator, processes, process_id)

    from moe_transformer import score
    from moe_transformer.decoding.framing import choose_task

    pairs: Iterable[tuple[str, str]] = []
    with cluster.together():
        if cluster.is_leader() and from_file and has_pairs:
            pairs = values.pairs(from_file)
        elif cluster.is_leader():
            wanted = values.lines(targets) if targets else [str(target)]
            if from_file:
                names = str(from_file), str(targets or "--target")
                pairs = _aligned(values.lines(from_file), wanted, names)
            else:
                pairs = zip(itertools.repeat(prompt or ""), wanted, strict=False)
    run = load_runs(run_dir, ensemble, step, settings, mesh)
    chosen = choose_task(run, task)
    if chosen.inputs and prompt is None and from_file is None:
        raise UserError(f"this task is {chosen.kinds}, so it needs --prompt or --from-file.")
    asked, shown = itertools.tee(cluster.each_from_leader(pairs))
    read = ((values.value(a, chosen.inputs), values.value(b, chosen.targets)) for a, b in asked)
    failures = values.Failures()
    on_error = failures.note if from_file or targets else None
    scores = score(run, read, task=task, batch_size=batch_size, on_error=on_error)
    for found, (a, b) in zip(scores, shown, strict=True):
        if cluster.is_leader():
            row = {"prompt": a, "target": b, **found._asdict(), "is_greedy": found.is_greedy}
            row |= {"log_prob": None} if math.isnan(found.log_prob) else {}
            values.show(json.dumps(row) if as_json else f"{found.log_prob:.4f}\t{found.tokens}")
    failures.require_none()


def _aligned(
    prompts: Iterable[str], targets: Iterable[str], names: tuple[str, str]
) -> Iterator[tuple[str, str]]:
    for number, pair in enumerate(itertools.zip_longest(prompts, targets), 1):
        if None not in pair:
            yield pair
        elif "".join(filter(None, pair)).strip():  # Blank lines may end either file.
            short, long = names if pair[0] is None else names[::-1]
            raise UserError(f"{long} has a line {number:,}, and {short} ends before it.")
