"""`moe fork`: a new run that goes on from a step of another, under other settings."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_transformer.config import section_name
from moe_transformer.errors import UserError
from moe_transformer.models.model import resolve
from moe_transformer.registry import register
from moe_transformer.runs.checkpoints import Stored, copy_checkpoint
from moe_transformer.runs.creation import new_folder, require_vacant
from moe_transformer.runs.metrics import copy_metrics
from moe_transformer.runs.paths import run_path
from moe_transformer.runs.record import environment
from moe_transformer.runs.run import TOKENIZER_FOLDER, Run, Step, as_stored, read_run
from moe_transformer.sharding import make_mesh
from moe_transformer.training.run_setup import FIXED
from moe_transformer.training.stored_state import stored_layout
from moe_transformer.training.trainer import Trainer

_log = logging.getLogger(__name__)


def fork(
    run_dir: Run | str | Path,
    out: str | Path,
    *,
    step: Step = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Copies the weights, the optimizer's state, the place in the data and the metrics so far.

    `settings` may change whatever leaves the arrays' shapes and the order of the data alone.
    """
    require_vacant(out := run_path(out))
    run_dir, step, settings = as_stored(run_dir, step, settings)
    record, _, step, tokenizer = read_run(run_dir, step, settings)
    source = record.config_at(step)
    config = resolve(source.override(settings or {}))
    changes = source.differences(config)
    sections = register.problem[record.problem].sections if record.problem else ()
    data = ("data", *map(section_name, sections))
    for key, (before, _) in changes.items():
        is_fixed = step and (key in FIXED or key.partition(".")[0] in data)
        if is_fixed or key == "model.parametrization" or (key == "lora.rank" and before and step):
            raise UserError(
                f"{key} must stay {before}, as a fork keeps the stored arrays and its place in the "
                "data. To take the weights alone, train a new run with rules.warm_start."
            )
    trainer = Trainer(config, tokenizer.vocab_size, make_mesh("data=1"), record.model_tasks())
    layout = stored_layout(trainer)
    Stored(run_dir, step, "weights", layout.weights)
    if step:
        Stored(run_dir, step, "optimizer", layout.optimizer, optional=layout.weights)

    history = [entry for entry in record.history if entry["step"] <= step]
    fields = {
        "config": config.to_dict(),
        "size": trainer.size,
        "history": [*history, {"step": step, **environment(), "changed": changes}],
        "origin": record.derived("forked", run_dir, step=step),
    }
    with new_folder(out) as folder:
        tokenizer.save(folder / TOKENIZER_FOLDER)
        copy_checkpoint(run_dir, step, folder)
        copy_metrics(run_dir, step, folder)
        record.model_copy(update=fields).write(folder)
    _log.info(f"{out} is at step {step} of {run_dir}. Go on with: moe train --run-dir {out}")
