"""Fits the law to runs, and says how sure each conclusion is."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.data import Tokenizer
from moe_transformer.experiments.comparisons.groups import Curve, read_curves, require_comparable
from moe_transformer.experiments.figures import panels
from moe_transformer.experiments.scaling_laws.law import Law, Points, fit, require_determined
from moe_transformer.models.layer_kinds import layer_kinds
from moe_transformer.models.layer_string import parse
from moe_transformer.runs.creation import counted_size
from moe_transformer.runs.record import TOKENIZER_FOLDER

RESAMPLES, DENSE = 200, "dense"
_WIDEST = 1.0
"""An exponent whose interval is wider is not determined."""


def scaling(
    run_dirs: Iterable[str | Path],
    *,
    metric: str = "eval/loss",
    by: str = "moe.router",
    baseline: str | None = None,
    budget: float | None = None,
    plot: str | Path | None = None,
) -> dict[str, Any]:
    """The law's `coefficients`, each of the `methods`, and the error on a `held_out` run.

    A method is a value of the setting `by`, or for routers "dense". An estimate is a `value` with
    the `low` and `high` ends of a 95% bootstrap interval. `budget` is in training FLOPs, by default
    the largest run's.
    """
    if isinstance(run_dirs, str):
        raise UserError("run_dirs is a list of folders: put a single one in brackets.")
    if budget is not None and not 0 < budget < np.inf:
        raise UserError(f"--budget {budget}: give a number of FLOPs above 0.")
    notes: list[str] = []
    curves = read_curves(run_dirs, metric, notes)
    require_comparable(curves, metric)
    if any(curve.higher_is_better for curve in curves):
        raise UserError(f"--metric {metric}: the law is of a loss, and here higher is better.")
    usable = [
        c
        for c in curves
        if c.is_finished and "flops" in c.spent and c.spent["flops"][-1] and c.values[-1] > 0
    ]
    notes += (
        f"Left out: {c.directory}, which has not trained to its end."
        for c in curves
        if c.directory not in {own.directory for own in usable}
    )
    if not usable:
        raise UserError("no run has trained to the end of its schedule.")
    points, names = _points(usable, by, baseline)
    require_determined(points, names)
    law, budget = fit(points, len(names)), budget or float(points.flops.max())
    laws = [law, *_resampled(points, law)]
    coefficients = {
        name: _estimate([getattr(own, name) for own in laws])
        for name in ("floor", "alpha", "beta", *["gamma"] * points.vary_experts())
    }
    for name, own in coefficients.items():
        if name != "floor" and own["high"] - own["low"] > _WIDEST:
            raise UserError(
                f"these runs do not determine {name}: it may be from {own['low']:.2f} to "
                f"{own['high']:.2f}. Add seeds, or a wider range of sizes and lengths."
            )
    if plot:
        _plot(points, law, names, metric, Path(plot))
    return {
        "metric": metric,
        "runs": len(usable),
        "coefficients": coefficients,
        "budget": budget,
        "methods": {name: _method(points, laws, m, budget) for m, name in enumerate(names)},
        "held_out": _held_out(points, usable, names, notes),
        "notes": notes,
    }


def _points(curves: Sequence[Curve], by: str, baseline: str | None) -> tuple[Points, list[str]]:
    rows, labels, known = [], [], {key for curve in curves for key in curve.settings()}
    if by not in known:
        raise UserError(f"--by {by} is no setting of these runs. {suggest(by, known)}")
    for curve in curves:
        config, value = Experiment(curve.record.config), curve.settings().get(by)
        size = curve.record.size or counted_size(
            curve.record, Tokenizer.load(curve.directory / TOKENIZER_FOLDER)
        )
        strings = filter(None, (config.model.layers, config.model.encoder_layers))
        counts = [
            own.moe.num_experts * own.moe.granularity
            for text in strings
            for kind, own in layer_kinds(config, parse(text))
            if hasattr(kind, "experts") and not own.moe.dense_twin
        ]
        is_dense = by == "moe.router" and not counts
        labels.append(DENSE if is_dense else value if isinstance(value, str) else json.dumps(value))
        spent = curve.spent["tokens"][-1], max(counts, default=1), curve.spent["flops"][-1]
        rows.append((size["params_active"], *spent))
    names = sorted(set(labels), key=lambda name: (name != (baseline or DENSE), name))
    if baseline and baseline not in names:
        raise UserError(f"--baseline {baseline} is not one of the methods: {', '.join(names)}.")
    params, tokens, experts, flops = np.array(rows, float).T
    methods, losses = [*map(names.index, labels)], [curve.values[-1] for curve in curves]
    return Points(params, tokens, experts, flops, np.array(methods), np.array(losses)), names


def _resampled(points: Points, law: Law) -> list[Law]:
    """By the residuals, as a ladder has too few runs to leave some out. A fit makes them small."""
    fitted, rng, count = law.loss(points), np.random.default_rng(0), len(points.losses)
    unknowns = 3 + points.vary_experts() + 2 * len(law.a)
    errors = np.log(points.losses / fitted) * (count / (count - unknowns)) ** 0.5
    drawn = (fitted * np.exp(rng.choice(errors, count)) for _ in range(RESAMPLES))
    return [fit(points._replace(losses=losses), len(law.a), law) for losses in drawn]


def _estimate(values: Sequence[float]) -> dict[str, float]:
    """The first is the fit's own."""
    low, high = np.quantile(values[1:], [0.025, 0.975]).tolist()
    return {"value": float(values[0]), "low": low, "high": high}


def _rates(points: Points, method: int) -> tuple[float, float]:
    """Its FLOPs for a parameter and a token, and its most experts."""
    own = points.some(points.methods == method)
    return float(np.median(own.flops / own.params / own.tokens)), float(own.experts.max())


def _method(points: Points, laws: Sequence[Law], method: int, budget: float) -> dict[str, Any]:
    (cost, experts), (base_cost, base_experts) = _rates(points, method), _rates(points, 0)
    splits = np.array([law.best_split(budget / cost, method, experts) for law in laws])
    needed = [
        base_cost * law.product_for(s[2], 0, base_experts)
        for law, s in zip(laws, splits, strict=True)
    ]
    columns = {"A": [law.a[method] for law in laws], "B": [law.b[method] for law in laws]}
    columns |= dict(zip(("params_active", "tokens", "loss"), splits.T.tolist(), strict=True))
    columns["compute_multiplier"] = [flops / budget for flops in needed]
    return {"experts": round(experts)} | {name: _estimate(own) for name, own in columns.items()}


def _held_out(points: Points, curves: Sequence[Curve], names: list[str], notes: list[str]) -> Any:
    """The costliest run, with its other seeds, by a fit of the rest."""
    largest = int(points.flops.argmax())
    is_alike = np.all([np.isclose(a, a[largest], 0.01) for a in (*points[:3], points.methods)], 0)
    try:
        require_determined(rest := points.some(~is_alike), names)
    except UserError as error:
        notes.append(f"No run is held out: without the largest, {error}")
        return None
    predicted = float(fit(rest, len(names)).loss(points)[largest])
    actual = float(points.losses[is_alike].mean())
    return {
        "run": str(curves[largest].directory),
        "predicted": predicted,
        "actual": actual,
        "error": predicted - actual,
    }


def _plot(points: Points, law: Law, names: Sequence[str], metric: str, path: Path) -> None:
    with panels(2, 2) as (figure, (frontier, parity)):
        if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise UserError(f"--plot {path}: name a file that ends in .png, .svg or .pdf.")
        budgets = np.geomspace(points.flops.min(), 3 * points.flops.max())
        for method, name in enumerate(names):
            own, (cost, experts) = points.some(points.methods == method), _rates(points, method)
            best = [law.best_split(flops / cost, method, experts)[2] for flops in budgets]
            (line,) = frontier.semilogx(budgets, best, label=name)
            frontier.plot(own.flops, own.losses, ".", color=line.get_color())
            parity.plot(law.loss(own), own.losses - law.loss(own), ".", color=line.get_color())
        frontier.set(xlabel="training FLOPs", ylabel=metric, title="The runs, and the best split")
        frontier.legend()
        parity.axhline(0, color="grey", linewidth=0.5)
        parity.set(xlabel="fitted", title="Measured less fitted")
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
