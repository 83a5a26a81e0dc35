"""A model's arrays in the host's memory, where a conversion works on them."""

import os
from collections.abc import Mapping, MutableMapping
from pathlib import Path

import numpy as np

from moe_transformer.config import Experiment
from moe_transformer.errors import UserError
from moe_transformer.models import Model
from moe_transformer.parameters import placeholders
from moe_transformer.runs.checkpoints import restore_for_use

TRAINED_K = "/router/trained_k"
Weights = dict[str, np.ndarray]


def read_weights(run_dir: Path, step: int, config: Experiment, model: Model) -> Weights:
    require_memory(layout := placeholders(model))
    return restore_for_use(run_dir, step, config, layout)


def require_memory(weights: Mapping[str, np.ndarray]) -> None:
    needed = sum(array.nbytes for array in weights.values())
    present = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > present:
        raise UserError(
            f"this model's weights take {needed / 2**30:,.1f} GiB of memory, and this machine has "
            f"{present / 2**30:,.1f} GiB."
        )


def keep_normalising(weights: MutableMapping[str, np.ndarray]) -> None:
    """Makes `top_k.normalize` hold at k = 1 too, as it does in a run that trained at a larger k."""
    for path in weights:
        if path.endswith(TRAINED_K):
            weights[path] = np.asarray(np.maximum(weights[path], 2))
