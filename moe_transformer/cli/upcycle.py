"""`moe upcycle`."""

from moe_transformer.cli import options


def command(
    run_dir: options.RunDir,
    out: options.NewRun,
    settings: options.Settings = None,
    step: options.Step = None,
    user_dir: options.UserDir = None,
) -> None:
    """Turn a dense run into a mixture of experts that starts with the same loss.

    Each ffn layer becomes moe. Choose the experts by --set moe.num_experts=N.
    """
    from moe_transformer import upcycle
    from moe_transformer.core.config import parse_assignments

    upcycle(run_dir, out, settings=parse_assignments(settings or ()), step=step)
