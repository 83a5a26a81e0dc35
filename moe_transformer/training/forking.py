"""`moe fork`: a new run that goes on from a step of another, under other settings."""

import functools
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from moe_transformer.core.config import Affects, Experiment, affects, section_name
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.core.sharding import make_mesh
from moe_transformer.models.lora import LoRAConfig
from moe_transformer.models.model import resolve
from moe_transformer.models.switches import require_switches
from moe_transformer.runs.checkpoints import (
    BATCHES,
    Stored,
    copy_checkpoint,
    has_item,
    require_forms,
    saved_steps,
)
from moe_transformer.runs.creation import finish_run, write_checkpoint
from moe_transformer.runs.deferred import Deferred
from moe_transformer.runs.folders import new_folder, require_vacant
from moe_transformer.runs.metrics import copy_metrics
from moe_transformer.runs.plug_ins import naming_missing
from moe_transformer.runs.record import PLUG_INS_FOLDER, TEACHERS_FOLDER, environment
from moe_transformer.runs.run import Run, source_of
from moe_transformer.runs.source import CheckpointStep, Source, saved_step
from moe_transformer.runs.weights import InMemory, WeightReader, differing, evaluated_item
from moe_transformer.storage.paths import run_path
from moe_transformer.storage.writing import copy_folder
from moe_transformer.training.resuming import require_same_rows
from moe_transformer.training.stages import start_stage
from moe_transformer.training.step import TrainState
from moe_transformer.training.stored_state import read_batches
from moe_transformer.training.trainer import Trainer

_log = logging.getLogger(__name__)


def fork(
    run_dir: Run | str | Path,
    out: str | Path,
    *,
    step: CheckpointStep = None,
    settings: Mapping[str, Any] | None = None,
    problem: str | None = None,
    data: str | Path | None = None,
) -> None:
    """Copies the weights, the optimizer's state, the place in the data and the metrics so far.

    `settings` may change whatever leaves the arrays' shapes and the order of the data alone, and
    `lora`: a trained adapter that the fork has no place for is merged into its matrix. A `Run`
    gives its weights as they are in memory.

    Given a `problem` or `data`, it starts a stage instead: a run at step 0 with the weights that
    the source evaluates with. The batch, the length and the optimizer may then change too.
    """
    require_vacant(out := run_path(out))
    source = source_of(run_dir, step)
    run_dir, record = source.directory, source.record
    before = record.config_at(source.step)
    loaded = before.override(_loaded_with(source))
    if problem or data:
        start_stage(source, loaded, out, problem, data, settings or {})
        return
    step = saved_step(run_dir, source.step, saved_steps(run_dir))
    config = loaded.override(settings or {})
    require_switches(config, record.problem)
    changes = before.differences(config := resolve(config))
    with naming_missing(run_dir, record):
        sections = register.problem[record.problem].sections if record.problem else ()
    problem_sections = [*map(section_name, sections)]
    for key, (was, _) in changes.items():
        is_state = affects(key) is Affects.STATE or key.partition(".")[0] in problem_sections
        changes_arrays = affects(key) is Affects.TOKENIZER or key == "model.parametrization"
        if changes_arrays or (step and is_state):
            raise UserError(
                f"{key} must stay {was}, as a fork keeps the stored arrays and its place in the "
                "data. To take the weights alone, give --problem, which starts a new stage."
            )
    require_same_rows(before, config, step)
    tasks = record.model_tasks()
    trainer = Trainer(config, source.tokenizer.vocab_size, make_mesh("data=1"), tasks)
    items = _rewritten(source, before, config, trainer)

    history = [entry for entry in record.history if entry["step"] <= step]
    fields = {
        "config": config.to_dict(),
        "size": trainer.size,
        "history": [*history, {"step": step, **environment(), "changed": changes}],
        "origin": record.derived("forked", run_dir, step=step),
    }
    with new_folder(out) as folder:
        if items:
            write_checkpoint(folder, step, items)
        else:
            copy_checkpoint(run_dir, step, folder)
        if step and trainer.pure.objective.keeps_start and 0 not in saved_steps(folder):
            copy_checkpoint(run_dir, saved_step(run_dir, 0, saved_steps(run_dir)), folder)
        copy_metrics(run_dir, step, folder)
        for name in (TEACHERS_FOLDER, PLUG_INS_FOLDER):
            copy_folder(run_dir / name, folder / name)
        finish_run(folder, record.model_copy(update=fields), source.tokenizer)
    _log.info(f"{out} is at step {step} of {run_dir}. Go on with: moe train --run-dir {out}")


def _loaded_with(source: Source) -> dict[str, Any]:
    """The settings in which a `Run` differs from its directory."""
    sections, settings = source.config.to_dict(), dict[str, Any]()
    for key in Experiment(source.record.config).differences(source.config):
        section, field, *_ = key.split(".")
        value = sections[section][field]  # As JSON, a mapping replaces the stored one.
        settings[f"{section}.{field}"] = json.dumps(value) if isinstance(value, dict) else value
    return settings


def _rewritten(
    source: Source, before: Experiment, config: Experiment, trainer: Trainer
) -> dict[str, Any] | None:
    """The items of the fork's checkpoint, or None if they are the source's as they stand."""
    run_dir, step, scale = source.directory, source.step, before[LoRAConfig].scale
    model, layout = trainer.abstract_model, trainer.paths.shapes(trainer.layout)
    names = ["weights", "average"] if has_item(run_dir, step, "average") else ["weights"]
    stored = {name: WeightReader(Stored(run_dir, step, name), model, scale) for name in names}
    evaluated, dropped = evaluated_item(run_dir, step, source.config), stored["weights"].dropped
    optimizer = _optimizer(source, layout, dropped) if step else {}

    replaced: dict[str, Deferred] = {}
    if config[LoRAConfig].rank and evaluated == "average":
        # The base model is the one that the source evaluates with.
        averages = stored["average"].deferred()
        replaced = {path: averages[path] for path in layout.frozen}
    if source.model is not None:
        held = WeightReader(InMemory(source.model), model, source.config[LoRAConfig].scale)
        in_memory = held.deferred()
        replaced |= {path: in_memory[path] for path in differing(held, stored[evaluated])}
    if not (replaced or dropped or stored["weights"].unpacked):
        return None
    items: dict[str, Any] = {"optimizer": optimizer}
    items[BATCHES] = jax.tree.map(Deferred.of, read_batches(run_dir, step))
    for name, weights in stored.items():
        arrays = weights.deferred()
        items[name] = {p: arrays[p] for p in arrays.keys() - weights.absent} | replaced
    return items


def _optimizer(source: Source, layout: TrainState, dropped: set[str]) -> dict[str, Any]:
    """The stored state, without that of the `dropped` adapters."""
    stored = Stored(source.directory, source.step, "optimizer")
    forms = {keys: form for keys, form in stored.forms.items() if dropped.isdisjoint(keys)}
    require_forms(forms, layout.optimizer, layout.weights, stored.name)
    arrays = {
        keys: Deferred(
            tuple(form.shape), np.dtype(form.dtype), functools.partial(stored.read, keys)
        )
        for keys, form in forms.items()
    }
    return unflatten_dict(arrays)
