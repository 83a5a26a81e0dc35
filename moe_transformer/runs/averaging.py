"""`moe average`: a new run whose weights are the mean of some checkpoints."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from flax import nnx

from moe_transformer.core.errors import UserError
from moe_transformer.models.by_layer import by_keys, layer_variables, placeholders
from moe_transformer.models.lora import LoRAConfig, without_adapters
from moe_transformer.models.rules import unquantized
from moe_transformer.runs.checkpoints import Stored, saved_steps
from moe_transformer.runs.creation import create_run
from moe_transformer.runs.folders import require_vacant
from moe_transformer.runs.record import environment
from moe_transformer.runs.run import stored_run
from moe_transformer.runs.source import read_source, saved_step
from moe_transformer.runs.weights import WeightReader
from moe_transformer.storage.paths import run_path

_log = logging.getLogger(__name__)


def average(
    run_dir: str | Path, out: str | Path, *, steps: Sequence[int] = (), last: int | None = None
) -> None:
    """Of the checkpoints of `steps`, or the `last` so many, or else all that have trained.

    The new run is at step 0. Variables without a gradient, such as a router's bias, are the
    newest checkpoint's. Adapters are merged first, as the product of their means is not the mean of
    their products.
    """
    require_vacant(out := run_path(out))
    source = read_source(run_dir := stored_run(run_dir), None)
    record, config = source.record, source.config
    saved = saved_steps(run_dir)
    if not steps and len(saved) > (last or 0):  # Step 0 may be kept only as a base or a reference.
        saved = [step for step in saved if step]
    if steps and last is not None:
        raise UserError("give --step or --last, not both.")
    if last is not None and not 1 <= last <= len(saved):
        raise UserError(f"--last {last}: {run_dir} has {len(saved)} checkpoints.")
    layout, is_default = placeholders(source.abstract_model(config)), not steps and not last
    steps = sorted({saved_step(run_dir, step, saved) for step in steps or saved[-(last or 0) :]})
    for step in list(steps):
        forms = Stored(run_dir, step, "weights", checked=False).forms
        if lacking := [path for path in layout if (path,) not in forms]:
            if not is_default:
                raise UserError(f"step {step} is from before {lacking[0]} was added.")
            steps.remove(step)
    if len(steps) < 2:
        raise UserError("an average needs two checkpoints or more. See train.keep_checkpoints.")

    if config[LoRAConfig].rank:  # Adapters merge into floats.
        config = unquantized(config)
    model = source.abstract_model(without_adapters(config))
    layout, scale = placeholders(model), config[LoRAConfig].scale
    sums = {p: np.zeros(layout[p].shape, np.float32) for p in layer_variables(model, nnx.Param)}
    for step in steps:
        restored = WeightReader(Stored(run_dir, step, "weights"), model, scale).restore(
            by_keys(layout)
        )
        weights = {path: restored.get((path,), zeros) for path, zeros in layout.items()}
        for path in sums:
            sums[path] += weights[path]
    weights |= {path: np.asarray(a / len(steps), layout[path].dtype) for path, a in sums.items()}
    fields = {
        "config": record.config if config is source.config else config.to_dict(),
        "history": [{"step": 0, **environment(), "changed": source.config.differences(config)}],
        "origin": record.derived("averaged", run_dir, steps=steps),
    }
    create_run(out, record.model_copy(update=fields), source.tokenizer, weights)
    _log.info(f"the mean of steps {str(steps)[1:-1]} of {run_dir} is step 0 of {out}")
