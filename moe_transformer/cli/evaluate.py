"""`moe eval`."""

import json
from typing import Annotated, Any

import typer

from moe_transformer.cli import options
from moe_transformer.cli.loading import load_runs
from moe_transformer.distributed import cluster
from moe_transformer.distributed.gpu_flags import share_the_card
from moe_transformer.errors import UserError


def command(
    run_dir: options.RunDir,
    split: options.Split = "validation",
    problem: options.Problem = None,
    data: options.Data = None,
    beam: Annotated[int, typer.Option(help="The beam's size, for metrics such as BLEU.")] = 4,
    length_penalty: options.LengthPenalty = 0.6,
    watch: Annotated[
        bool, typer.Option("--watch", help="Score each checkpoint once, until the run is finished.")
    ] = False,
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
    """Score a run on every target of a split, of its own data or of --problem and --data."""
    share_the_card()
    cluster.join(coordinator, processes, process_id)

    import moe_transformer as moe
    from moe_transformer.config import parse_assignments

    asked: Any = {"problem": problem, "data": data, "beam": beam, "length_penalty": length_penalty}
    if not watch:
        run = load_runs(run_dir, ensemble, step, settings, mesh)
        _show({"step": run.step, **moe.evaluate(run, split, **asked)}, as_json)
        return
    if step or ensemble:
        raise UserError("--watch takes each step of one run, so no --step and no --ensemble.")
    changes = parse_assignments(settings or ())
    for scores in moe.watch(run_dir, split, settings=changes, mesh=mesh, **asked):
        _show(scores, as_json)


def _show(scores: dict[str, float], as_json: bool) -> None:
    if not cluster.is_leader():
        return
    if as_json:
        print(json.dumps(scores), flush=True)
        return
    for name, value in scores.items():
        form = "," if isinstance(value, int) else ".4f" if value < 1e6 else ".4g"
        print(f"{name:{max(map(len, scores))}}  {value:{form}}", flush=True)
