"""Loads what `eval`, `decode` and `score` were asked for."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moe_transformer.runs import Run


def load_runs(
    run_dir: str,
    others: list[str] | None,
    step: str | None,
    settings: list[str] | None,
    mesh: str | None,
) -> "Run":
    from moe_transformer import ensemble, load
    from moe_transformer.core.config import parse_assignments

    changes, folders = parse_assignments(settings or ()), [run_dir, *(others or ())]
    return ensemble([load(folder, step=step, settings=changes, mesh=mesh) for folder in folders])
