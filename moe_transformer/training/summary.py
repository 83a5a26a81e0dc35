"""Turns one step's statistics into the keys of metrics.jsonl."""

from typing import Any

import numpy as np

from moe_transformer.layers import Stats


def summarise(stats: Stats) -> dict[str, Any]:
    row = {name: np.asarray(value).tolist() for name, value in stats.means.items()}
    row["aux_loss"] = sum(map(float, stats.losses.values()), 0.0)
    row |= {f"aux/{name}": float(value) for name, value in stats.losses.items()}
    for name, counts in stats.counts.items():
        counts_E = np.asarray(counts)
        load_E = counts_E / max(counts_E.sum(), 1)
        used = load_E[load_E > 0]
        row[f"{name}/load"] = load_E.round(6).tolist()
        row[f"{name}/entropy"] = float(np.sum(used * np.log(1 / used)))
        row[f"{name}/dead"] = len(load_E) - len(used)
    return {f"train/{name}": value for name, value in row.items()}
