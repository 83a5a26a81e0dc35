"""`moe eval`."""

import json
from typing import Annotated

import typer

from moe_transformer import cluster
from moe_transformer.cli import options


def command(
    run_dir: options.RunDir,
    split: Annotated[str, typer.Option(help="train, validation or test.")] = "validation",
    problem: options.Problem = None,
    data: options.Data = None,
    beam: Annotated[int, typer.Option(help="The beam's size, for metrics such as BLEU.")] = 4,
    length_penalty: options.LengthPenalty = 0.6,
    step: options.Step = None,
    settings: options.Settings = None,
    mesh: options.Mesh = None,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
    as_json: options.Json = False,
    user_dir: options.UserDir = None,
) -> None:
    """Score a run on every target of a split, of its own data or of --problem and --data."""
    cluster.join(coordinator, processes, process_id)

    from moe_transformer import evaluate, load
    from moe_transformer.config import parse_assignments

    run = load(run_dir, step=step, settings=parse_assignments(settings or ()), mesh=mesh)
    found = evaluate(
        run, split, problem=problem, data=data, beam=beam, length_penalty=length_penalty
    )
    scores = {"step": run.step, **found}
    if not cluster.is_leader():
        return
    if as_json:
        print(json.dumps(scores))
        return
    for name, value in scores.items():
        form = "," if isinstance(value, int) else ".4f" if value < 1e6 else ".4g"
        print(f"{name:{max(map(len, scores))}}  {value:{form}}")
