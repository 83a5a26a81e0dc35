"""`moe train`."""

from typing import Annotated

import typer

from moe_transformer.cli import options
from moe_transformer.core.errors import UserError
from moe_transformer.core.native_build import build_in_background
from moe_transformer.distributed import cluster
from moe_transformer.distributed.gpu_flags import allow_pinned_memory


def command(
    run_dir: options.RunDir,
    hparams: options.Hparams = None,
    problem: options.Problem = None,
    data: options.Data = None,
    settings: options.Settings = None,
    scale: options.Scale = None,
    steps: Annotated[
        int | None, typer.Option(help="The step at which this call stops. By default train.steps.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Short for --set train.seed=N.")] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Write a JAX trace of a few steps to DIR/profile.")
    ] = False,
    wandb: options.Wandb = None,
    mesh: options.Mesh = None,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
    user_dir: options.UserDir = None,
) -> None:
    """Train a model, or resume the run in --run-dir.

    When resuming, --hparams, --problem and --data default to the run's own. --hparams may be
    another run's config.json, which repeats that run.
    """
    build_in_background()
    allow_pinned_memory()
    cluster.join(coordinator, processes, process_id)

    from moe_transformer.cli.configuring import configured, stored_record, warn_of_differences
    from moe_transformer.core.config import parse_assignments
    from moe_transformer.core.registry import register
    from moe_transformer.data.vocabulary import with_own_tokenizer
    from moe_transformer.runs.record import RECORD_FILE, stored_data
    from moe_transformer.storage.paths import locate, run_path
    from moe_transformer.training import train
    from moe_transformer.training.run_setup import is_run

    folder = run_path(run_dir)
    if hparams is None and not is_run(folder):
        raise UserError(f"{run_dir} holds no run to resume. A new one needs --hparams.")
    if scale is not None and hparams is None:
        raise UserError("--scale needs --hparams. A run resumes at its own size.")
    changes = parse_assignments(settings or ()) | ({} if seed is None else {"train.seed": seed})
    config = configured(hparams or str(folder / RECORD_FILE), changes, scale)
    if hparams and not is_run(folder) and (repeated := stored_record(hparams)):
        warn_of_differences(repeated)
        if problem in (None, repeated.problem):
            problem, data = repeated.problem, data or (repeated.data and str(stored_data(repeated)))
    if problem and "data.tokenizer" in changes and not is_run(folder):
        with_own_tokenizer(
            config, register.problem[problem](config, data and locate(data)), insist=True
        )
    train(
        config,
        folder,
        problem=problem,
        data=data,
        steps=steps,
        mesh=mesh,
        profile=profile,
        wandb=wandb,
    )
