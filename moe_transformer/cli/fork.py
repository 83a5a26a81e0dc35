"""`moe fork`."""

from moe_transformer.cli import options


def command(
    run_dir: options.RunDir,
    out: options.NewRun,
    step: options.Step = None,
    problem: options.Problem = None,
    data: options.Data = None,
    settings: options.Settings = None,
    user_dir: options.UserDir = None,
) -> None:
    """Copy a run at a step, with its optimizer and its place in the data, under other settings.

    With --problem or --data, start a new stage from its weights instead, at step 0.
    """
    from moe_transformer import fork
    from moe_transformer.core.config import parse_assignments

    fork(
        run_dir,
        out,
        step=step,
        settings=parse_assignments(settings or ()),
        problem=problem,
        data=data,
    )
