"""The part of a report that comes from metrics.jsonl."""

from pathlib import Path
from typing import Any

from moe_transformer.experiments.reports import pictures
from moe_transformer.layers.moe.routed import ROUTE_CHANGES
from moe_transformer.models.by_layer import in_model_order
from moe_transformer.runs import Run, read_metrics

MAX_POINTS = 1000


def history(run: Run) -> dict[str, Any]:
    series = _series(run.directory, run.step)

    def each(suffix: str) -> dict[str, pictures.Series]:
        keys = (key for key in series if key.endswith(suffix))
        by_layer = {key.removeprefix("train/").removesuffix(suffix): series[key] for key in keys}
        return {name: by_layer[name] for name in in_model_order(run.model, by_layer)}

    def named(*keys: str) -> dict[str, pictures.Series]:
        return {key: series[key] for key in keys if key in series}

    curves = {"loss, in nats": named("train/loss", "eval/loss")}
    curves["reward"] = named("train/reward", "eval/reward")
    curves["margin"] = named("train/margin", "eval/margin")
    others = "eval/accuracy", "train/aux_loss", "train/grad_norm", "train/learning_rate"
    curves |= {key: named(key) for key in others}
    if speeds := series.get("tokens_per_second"):  # The first is the compiler's.
        curves["tokens a second"] = {"": (speeds[0][1:], speeds[1][1:])}
    health = {
        "dead experts in a step's batch": each("/experts/dead"),
        "entropy of the load, in nats": each("/experts/entropy"),
        "share of the choices dropped": each("/drop_rate"),
    }
    changes = each(f"/{ROUTE_CHANGES}")
    changes.pop(ROUTE_CHANGES, None)  # The layers' mean.
    return {
        "curves": pictures.lines(curves),
        "loads": pictures.loads(each("/experts/load")),
        "health": pictures.lines(health),
        "route_changes": pictures.lines({"share of the choices": changes}),
        "has_drops": bool(each("/drop_rate")),
    }


def _series(run_dir: Path, last_step: int) -> dict[str, Any]:
    """By key, evenly thinned as it is read, so that a long run takes no more memory."""
    points: dict[str, list[tuple[int, Any]]] = {}
    seen: dict[str, int] = {}
    strides: dict[str, int] = {}
    for row in read_metrics(run_dir):
        for key, value in row.items() if row["step"] <= last_step else ():
            seen[key] = seen.get(key, -1) + 1
            if value is not None and seen[key] % strides.setdefault(key, 1) == 0:
                points.setdefault(key, []).append((row["step"], value))
                if len(points[key]) > MAX_POINTS:
                    points[key], strides[key] = points[key][::2], 2 * strides[key]
    return {key: tuple(zip(*own, strict=True)) for key, own in points.items()}
