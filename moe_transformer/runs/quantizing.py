"""`moe quantize`: a new run whose matrices are integers."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import WeightParam, is_packed, is_table, stored_weight
from moe_transformer.core.weights import FORMATS
from moe_transformer.models import Model
from moe_transformer.models.by_layer import layer_variables, placeholders
from moe_transformer.runs.creation import create_run
from moe_transformer.runs.deferred import Deferred
from moe_transformer.runs.folders import require_vacant
from moe_transformer.runs.record import environment
from moe_transformer.runs.run import Run, source_of
from moe_transformer.runs.source import CheckpointStep
from moe_transformer.storage.paths import run_path

_log = logging.getLogger(__name__)
_LAYERS = r"^(en|de)coder/(?!.*router).*/w_(?!shared_gate|slots|k_up|v_up|mix)\w+(/\d+)?$"
"""Not those that route, nor those that their layer reads whole and would unpack for each token."""
_TABLES = "embedding$"
_FORMATS = {8: {_LAYERS: "int8", _TABLES: "int8"}, 4: {_LAYERS: "int4", _TABLES: "int8"}}
"""By bits, the `rules.dtype` that it adds. Routers, norms and biases stay as they are."""
_PIECE_WEIGHTS = 2**19
"""So many are packed at a time, which stay in the cache."""


def quantize(
    run_dir: Run | str | Path, out: str | Path, *, bits: int, step: CheckpointStep = None
) -> None:
    """Makes a run at step 0 whose layers' matrices have 8 or 4 `bits`. Embeddings have 8.

    Any adapters are merged first. It holds one tensor at a time.
    """
    if bits not in _FORMATS:
        raise UserError(f"--bits {bits}: use 8 or 4.")
    require_vacant(out := run_path(out))
    source = source_of(run_dir, step)
    matrices = layer_variables(source.abstract_model(source.config), WeightParam)
    if any(map(is_packed, matrices.values())):
        raise UserError(
            f"{source.directory} is quantised already, and rounding it again would lose more. "
            "Quantise the run that it was made from, or a fork with --set 'rules.dtype={}'."
        )
    before, weights = source.merged()
    rules = {
        p: name for p, name in _FORMATS[bits].items() if any(re.search(p, m) for m in matrices)
    }
    kept = {pattern: name for pattern, name in before.rules.dtype.items() if pattern not in rules}
    config = before.override({"rules.dtype": json.dumps(kept | rules)})
    if not (packed := packed_weights(source.abstract_model(config), weights)):
        raise UserError(
            f"no matrix of {source.directory} can be quantised. One needs a multiple of 32 inputs, "
            "and of 16 outputs."
        )
    count = sum(weights[path].size for path in packed)
    weights |= packed
    changed = Experiment(source.record.config).differences(config)
    fields = {
        "config": config.to_dict(),
        "history": [{"step": 0, **environment(), "changed": changed}],
        "origin": source.record.derived("quantized", source.directory, step=source.step, bits=bits),
    }
    create_run(out, source.record.model_copy(update=fields), source.tokenizer, weights)
    size = sum(array.nbytes for array in weights.values())
    _log.info(f"{out} has {count:,} quantised weights, and takes {size / 1e6:,.1f} MB in all")


def packed_weights(model: Model, floats: Mapping[str, Deferred]) -> dict[str, Deferred]:
    """Returns what an abstract model stores of `floats`, for each matrix that it packs."""
    shapes = placeholders(model)
    return {
        path: _packing(path, floats[path], matrix, shapes[path].shape)
        for path, matrix in layer_variables(model, WeightParam).items()
        if is_packed(matrix)
    }


def _packing(path: str, floats: Deferred, matrix: Any, shape: tuple[int, ...]) -> Deferred:
    pack, transposes = FORMATS[stored_weight(matrix).format].pack, is_table(matrix)

    def read() -> np.ndarray:
        values, blocks = floats.read(), np.empty(shape, np.uint8)
        values = values.T if transposes else values
        columns = values.shape[-1] // shape[-3]
        tiles = max(_PIECE_WEIGHTS // (values.shape[-2] * columns), 1)
        for index in np.ndindex(shape[:-3]):
            for first in range(0, shape[-3], tiles):
                piece = values[index][:, first * columns : (first + tiles) * columns].astype(
                    np.float32
                )
                if not np.isfinite(piece).all():
                    raise UserError(f"{path} is not finite, and cannot be quantised.")
                blocks[index][first : first + tiles] = pack(jnp.asarray(piece))
        return blocks

    return Deferred(shape, np.dtype(np.uint8), read)
