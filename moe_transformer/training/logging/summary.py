"""Turns statistics into the keys of metrics.jsonl, and scores into a line of progress."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from moe_transformer.layers import Stats
from moe_transformer.layers.layer import BY_SOURCE
from moe_transformer.training.step import FLOPS_CHANGE, LAYER_GRAD_NORMS

_HEADLINES = ("bits_per_byte", "bits_per_dim", "accuracy", "margin", "reward")


def summarise(
    stats: Stats,
    parts: Mapping[str, Stats],
    sources: Mapping[str, Mapping[str, float]],
    unweighted: Set[str],
) -> dict[str, Any]:
    """Of one step. In a mixture, the loss is the mean of its `parts`' latest ones.

    It leaves out the auxiliary losses that are 0 because their names are `unweighted`.
    """
    row = _row(stats, unweighted)
    for name, own in parts.items():
        row |= {f"{name}/{key}": value for key, value in _row(own, unweighted).items()}
    for index, (name, known) in enumerate(sources.items()):
        row |= {f"{name}/{key}": v for key, v in {**known, **_of_source(stats, index)}.items()}
    if parts:
        row["loss"] = float(np.mean([own.means["loss"] for own in parts.values()]))
    return {f"train/{name}": value for name, value in row.items()}


def headline(row: Mapping[str, float], prefix: str = "") -> str:
    scores = {key.removeprefix(prefix): value for key, value in row.items()}
    shown = ["loss", *(key for key in scores if key.rpartition("/")[2] in _HEADLINES)]
    return "  ".join(f"{key} {scores[key]:.4f}" for key in shown)


def _row(stats: Stats, unweighted: Set[str]) -> dict[str, Any]:
    row = {name: np.asarray(value).tolist() for name, value in _whole(stats.means | stats.maxima)}
    row.pop(LAYER_GRAD_NORMS, None)
    row.pop(FLOPS_CHANGE, None)
    row["aux_loss"] = sum(map(float, stats.losses.values()), 0.0)
    for name, value in stats.losses.items():
        if value or name.rpartition("/")[2] not in unweighted:
            row[f"aux/{name}"] = float(value)
    return row | _loads(dict(_whole(stats.counts)))


def _whole(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in values.items() if not name.endswith(BY_SOURCE)]


def _of_source(stats: Stats, index: int) -> dict[str, Any]:
    """Nothing if the step had none of its rows."""
    counts = {
        n.removesuffix(BY_SOURCE): a[index] for n, a in stats.counts.items() if BY_SOURCE in n
    }
    row = _loads({name: own for name, own in counts.items() if own.any()})
    if (targets := stats.means.get(f"targets{BY_SOURCE}")) is not None and targets[index]:
        row["loss"] = float(stats.means[f"nats{BY_SOURCE}"][index] / targets[index])
    return row


def _loads(counts_by_name: Mapping[str, Any]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, counts in counts_by_name.items():
        counts_E = np.asarray(counts)
        load_E = counts_E / max(counts_E.sum(), 1)
        used = load_E[load_E > 0]
        row[f"{name}/load"] = load_E.round(6).tolist()
        row[f"{name}/entropy"] = float(np.sum(used * np.log(1 / used)))
        row[f"{name}/dead"] = len(load_E) - len(used)
    return row
