"""Turns statistics into the keys of metrics.jsonl, and scores into a line of progress."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from moe_transformer.layers import Stats
from moe_transformer.training.step import LAYER_GRAD_NORMS

_HEADLINES = ("bits_per_byte", "bits_per_dim", "accuracy")


def summarise(stats: Stats, parts: Mapping[str, Stats], unweighted: Set[str]) -> dict[str, Any]:
    """Of one step. In a mixture, the loss is the mean of its `parts`' latest ones.

    It leaves out the auxiliary losses that are 0 because their names are `unweighted`.
    """
    row = _row(stats, unweighted)
    for name, own in parts.items():
        row |= {f"{name}/{key}": value for key, value in _row(own, unweighted).items()}
    if parts:
        row["loss"] = float(np.mean([own.means["loss"] for own in parts.values()]))
    return {f"train/{name}": value for name, value in row.items()}


def headline(row: Mapping[str, float], prefix: str = "") -> str:
    scores = {key.removeprefix(prefix): value for key, value in row.items()}
    shown = ["loss", *(key for key in scores if key.rpartition("/")[2] in _HEADLINES)]
    return "  ".join(f"{key} {scores[key]:.4f}" for key in shown)


def _row(stats: Stats, unweighted: Set[str]) -> dict[str, Any]:
    row = {name: np.asarray(value).tolist() for name, value in stats.means.items()}
    row.pop(LAYER_GRAD_NORMS, None)
    row["aux_loss"] = sum(map(float, stats.losses.values()), 0.0)
    for name, value in stats.losses.items():
        if value or name.rpartition("/")[2] not in unweighted:
            row[f"aux/{name}"] = float(value)
    for name, counts in stats.counts.items():
        counts_E = np.asarray(counts)
        load_E = counts_E / max(counts_E.sum(), 1)
        used = load_E[load_E > 0]
        row[f"{name}/load"] = load_E.round(6).tolist()
        row[f"{name}/entropy"] = float(np.sum(used * np.log(1 / used)))
        row[f"{name}/dead"] = len(load_E) - len(used)
    return row
