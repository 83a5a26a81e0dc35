"""`moe eval`."""

import json
from typing import Annotated, Any

import typer

from moe_transformer.cli import options
from moe_transformer.cli.loading import load_runs
from moe_transformer.core.errors import UserError
from moe_transformer.distributed import cluster
from moe_transformer.distributed.gpu_flags import share_the_card


def command(
    run_dir: options.RunDir,
    split: options.Split = "validation",
    problem: options.Problem = None,
    data: options.Data = None,
    beam: Annotated[int, typer.Option(help="The beam's size, for metrics such as BLEU.")] = 4,
    length_penalty: options.LengthPenalty = 0.6,
    tasks: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Tasks of lm-evaluation-harness, in place of a split."),
    ] = None,
    include_path: Annotated[
        str | None, typer.Option(metavar="DIR", help="A folder of your own task files.")
    ] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Documents of each task.")] = None,
    num_fewshot: Annotated[
        int | None, typer.Option(metavar="N", help="Examples before each. By default the task's.")
    ] = None,
    chat_template: Annotated[
        bool, typer.Option("--chat-template", "--apply-chat-template", help="Ask tasks as a chat.")
    ] = False,
    batch_size: Annotated[int, typer.Option(min=1, help="Tasks' prompts at once.")] = 16,
    wandb: options.Wandb = None,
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
    """Score a run on every target of a split, of its own data or of --problem and --data.

    With --tasks, it runs lm-evaluation-harness instead.
    """
    share_the_card()
    cluster.join(coordinator, processes, process_id)

    import moe_transformer as moe
    from moe_transformer.core.config import parse_assignments
    from moe_transformer.evaluation.tasks import require_harness
    from moe_transformer.runs.record import read_record
    from moe_transformer.runs.task_scores import flat_scores
    from moe_transformer.storage.paths import run_path
    from moe_transformer.training.logging.tracking import Tracker, require_mode

    asked: Any = {"problem": problem, "data": data, "beam": beam, "length_penalty": length_penalty}
    for_tasks: Any = {"include_path": include_path, "limit": limit, "num_fewshot": num_fewshot}
    if tasks is not None:
        if problem or data:
            raise UserError("--tasks have their own data, so no --problem and no --data.")
        require_harness()
        asked = for_tasks | {
            "tasks": tasks,
            "chat_template": chat_template,
            "batch_size": batch_size,
        }
    elif chat_template or wandb or set(for_tasks.values()) != {None}:
        raise UserError(
            "--include-path, --limit, --num-fewshot, --chat-template and --wandb need --tasks."
        )
    if watch and (step or ensemble):
        raise UserError("--watch takes each step of one run, so no --step and no --ensemble.")
    require_mode(wandb)
    if not watch:
        run = load_runs(run_dir, ensemble, step, settings, mesh)
        if tasks is None:
            _show({"step": run.step, **moe.evaluate(run, split, **asked)}, as_json)
            return
    tracker = Tracker(wandb, folder := run_path(run_dir), read_record(folder))
    try:
        if watch:
            changes = parse_assignments(settings or ())
            for row in moe.watch(run_dir, split, settings=changes, mesh=mesh, **asked):
                tracker.log(row)
                _show(row, as_json)
        else:
            scores = moe.evaluate_tasks(run, **asked)
            tracker.log(row := {"step": run.step, **flat_scores(scores)})
            _show(scores if as_json else row, as_json)
    finally:
        tracker.close(failed=False)


def _show(scores: dict[str, Any], as_json: bool) -> None:
    if not cluster.is_leader():
        return
    if as_json:
        print(json.dumps(scores), flush=True)
        return
    for name, value in scores.items():
        form = "," if isinstance(value, int) else ".4f" if value < 1e6 else ".4g"
        print(f"{name:{max(map(len, scores))}}  {value:{form}}", flush=True)
