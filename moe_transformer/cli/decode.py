"""`moe decode`."""

import itertools
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from moe_transformer.cli import options, values
from moe_transformer.cli.loading import load_runs
from moe_transformer.core.errors import UserError
from moe_transformer.distributed import cluster
from moe_transformer.distributed.gpu_flags import share_the_card


def command(
    run_dir: options.RunDir,
    prompt: options.Prompt = None,
    from_file: options.FromFile = None,
    task: options.Task = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="By default 128 for a continuation, and else what fits.")
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(help="0 is greedy. By default 1 for continuations and images, and else 0."),
    ] = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    stop: options.Stop = None,
    beam: Annotated[int, typer.Option(help="Search with a beam of this size.")] = 1,
    length_penalty: options.LengthPenalty = 0.6,
    samples: Annotated[int, typer.Option(min=1, help="Outputs for each prompt.")] = 1,
    seed: options.Seed = 0,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where images go.")] = Path("samples"),
    complete: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An image whose start is kept.")
    ] = None,
    keep: Annotated[float, typer.Option(help="The share of --complete that is kept.")] = 0.5,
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
    """Answer a prompt, the lines of a file or of standard input, or what you type."""
    if prompt is not None and from_file is not None:
        raise UserError("give --prompt or --from-file, not both.")
    share_the_card()
    cluster.join(coordinator, processes, process_id)

    from moe_transformer.data import Image, Text, read_image
    from moe_transformer.decoding import stream
    from moe_transformer.decoding.framing import choose_task

    prompts: Iterable[str] = [] if prompt is None else [prompt]
    with cluster.together():
        if from_file and cluster.is_leader():
            prompts = values.lines(from_file)
    run = load_runs(run_dir, ensemble, step, settings, mesh)
    chosen = choose_task(run, task)
    draws = isinstance(chosen.targets, Image)
    is_typed = False
    with cluster.together():
        start = read_image(complete, getattr(chosen.targets, "shape", None)) if complete else None
        if draws and cluster.is_leader():
            out.mkdir(parents=True, exist_ok=True)
        if prompt is None and not from_file and cluster.is_leader():
            if draws and chosen.inputs is None:
                prompts = [""]
            elif sys.stdin.isatty():
                prompts, batch_size, is_typed = values.typed(), samples, True
            else:
                prompts = values.lines(values.STANDARD_INPUT)
    asked, shown = itertools.tee(
        line for line in cluster.each_from_leader(prompts) for _ in range(samples)
    )
    failures, is_typed = values.Failures(), cluster.from_leader(is_typed)
    continues = chosen.inputs is None and chosen.targets == Text()
    streams = (is_typed or prompt is not None) and samples == 1 and continues and not as_json
    show = values.show if cluster.is_leader() else lambda *_, **__: None

    def read(line: str) -> Any:
        if streams:
            show(line, end="")
        return values.value(line, chosen.inputs)

    outputs = stream(
        run,
        map(read, asked),
        task=task,
        complete=start,
        keep=keep,
        on_error=failures.note if prompt is None else None,
        on_text=(lambda _, text: show(text, end="")) if streams else None,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        beam=beam,
        length_penalty=length_penalty,
        seed=seed,
        stop=stop or (),
        refill=not is_typed,
        batch_size=cluster.from_leader(batch_size),
    )
    numbers = itertools.count()
    for (_, output), line in zip(outputs, shown, strict=True):
        if not cluster.is_leader():
            continue
        text = output if isinstance(output, str) else values.save(output, out, numbers)
        if as_json:
            values.show(json.dumps({"prompt": line, "text": text}))
        elif continues:
            values.show("" if streams else line + text)
        else:  # An answer stays on its input's line.
            values.show(text.replace("\r", "\\r").replace("\n", "\\n"))
    failures.require_none()
