"""Puts a run's report together."""

import functools
import operator
from pathlib import Path
from typing import Any

import jinja2

from moe_transformer.core.config import flatten
from moe_transformer.evaluation.scores import open_data
from moe_transformer.experiments.reports.history import history
from moe_transformer.experiments.reports.routing_analysis import (
    analyse_routing,
    by_domain,
    unreported_layers,
)
from moe_transformer.models import model_size
from moe_transformer.runs import Run, read_metrics
from moe_transformer.runs.run import as_run
from moe_transformer.storage.paths import run_path
from moe_transformer.storage.writing import write_atomically


def report(
    run: Run | str | Path,
    out: str | Path | None = None,
    *,
    split: str = "validation",
    problem: str | None = None,
    data: str | Path | None = None,
) -> Path:
    """Writes one HTML file, by default report.html in the run, and returns its path.

    The routing is that of the start of `split`, by default in the run's own data.
    """
    run = as_run(run)
    path = run_path(out) if out else run.directory / "report.html"
    named = open_data(run, split, problem, data).parts_by_name()
    parts = [
        analyse_routing(run, p, split) | {"name": n} for n, p in named.items() if split in p.splits
    ]
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    page = templates.get_template("page.html").render(
        run=run,
        split=split,
        size=model_size(run.model, run.config.train.seq_len),
        settings=flatten(run.config.to_dict()),
        history=history(run),
        parts=parts,
        unreported=unreported_layers(run, [part["layers"] for part in parts]),
        domains=by_domain(parts),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, [page.encode(errors="replace")])
    return path


def report_numbers(
    run: Run | str | Path,
    *,
    split: str = "validation",
    problem: str | None = None,
    data: str | Path | None = None,
) -> dict[str, Any]:
    """The report's figures as JSON values: `size`, the last `metrics`, and each of the `layers`.

    A layer's `saturation` is, by checkpoint, the share of its last choices that were already made.
    In a mixture or a blend, the layers are under `parts`. The `unreported` ones gave no routes.
    """
    run = as_run(run)
    named = (dataset := open_data(run, split, problem, data)).parts_by_name()
    parts = {
        n: analyse_routing(run, p, split, draws=False)
        for n, p in named.items()
        if split in p.splits
    }
    rows = (row for row in read_metrics(run.directory) if row["step"] <= run.step)
    metrics: dict[str, Any]
    size, metrics = (
        model_size(run.model, run.config.train.seq_len),
        functools.reduce(operator.or_, rows, {}),
    )
    routing = (
        {"layers": next(iter(parts.values()))} if dataset.parts() == [dataset] else {"parts": parts}
    )
    numbers = {"step": run.step, "size": size, "metrics": metrics, **routing}
    return numbers | {"unreported": unreported_layers(run, parts.values())}
