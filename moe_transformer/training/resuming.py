"""What a start must share with the run that it continues, and the history of what it changes."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from moe_transformer.core.config import Affects, Experiment, affecting, affects
from moe_transformer.core.errors import UserError
from moe_transformer.core.ramp import Ramp
from moe_transformer.data.blends.blend import weights_until
from moe_transformer.models import Model
from moe_transformer.models.by_layer import placeholders
from moe_transformer.runs.checkpoints import Stored, require_forms, saved_steps
from moe_transformer.runs.record import (
    Record,
    environment,
)
from moe_transformer.runs.weights import dropped_adapters

_log = logging.getLogger(__name__)


def require_same_weights(run_dir: Path, model: Model) -> None:
    """Refuses settings that the weights of step 0 do not fit."""
    stored, shapes = Stored(run_dir, 0, "weights", checked=False), placeholders(model)
    if dropped_adapters(stored.forms, shapes):
        raise UserError(
            f"{run_dir} has trained adapters that these lora settings have no place for. Give "
            "the settings to moe fork, which merges them."
        )
    require_forms(stored.forms, shapes, (), stored.name)


def require_same_settings(
    run_dir: Path, stored: Record, config: Experiment, problem: str, done: int
) -> None:
    """Before its first step, a run is bound only by its tokenizer and the shapes of its weights."""
    changes, has_trained = Experiment(stored.config).differences(config), done > 0
    fixed = {key: changes[key] for key in affecting(Affects.TOKENIZER, changes)}
    if has_trained:
        fixed = {
            key: pair for key, pair in changes.items() if not affects(key).may_change_on_resume
        }
        if problem != stored.problem:
            fixed["problem"] = (stored.problem, problem)
    _refuse(run_dir, "settings", fixed)
    require_same_rows(Experiment(stored.config), config, done)
    if any(key.startswith("rules.warm_start") and now for key, (_, now) in changes.items()):
        raise UserError(
            f"rules.warm_start has no effect on {run_dir}, which has weights of its own. "
            "Use a new --run-dir."
        )
    for key, (before, now) in changes.items():
        if has_trained or not key.startswith("train."):
            _log.warning("%s was %s, and is %s for any further steps.", key, before, now)


def require_same_rows(before: Experiment, config: Experiment, done: int) -> None:
    """A ramp may change for the steps that are still to come. Otherwise rows would be lost."""
    was, now = (list(Ramp(each.train).phases(done)) for each in (before, config))
    if was != now:
        kept = json.dumps({steps.start: size for steps, size in was[1:]})
        raise UserError(
            f"train.batch_ramp must stay {kept} for the {done} steps that were taken. It may "
            f"change from train.batch_ramp.{done} on."
        )


def require_same_data(run_dir: Path, stored: Record, record: Record, done: int) -> None:
    """A blend's weights may change for the steps that are still to come."""
    if stored.batch_source != record.batch_source:
        sources = (each.batch_source or "the problem's" for each in (stored, record))
        _refuse(run_dir, "batches", {"batches": tuple(sources)})  # type: ignore[dict-item]
    changes = {}
    for split in ("train", "validation"):
        before, now = (each.fingerprint.get(split) for each in (stored, record))
        before, now = before and weights_until(before, done), now and weights_until(now, done)
        if before != now:
            changes[split] = before, now
    if not stored.reads_anew:
        _refuse(run_dir, "data", changes)
        return
    differing = f" Its {' and '.join(changes)} data is not the same as before." * bool(changes)
    _log.warning("%s: %s.%s", run_dir, stored.reads_anew, differing)


def _refuse(run_dir: Path, what: str, changes: Mapping[str, tuple[Any, Any]]) -> None:
    if changes:
        lines = "".join(f"  {key}: stored {a}, given {b}\n" for key, (a, b) in changes.items())
        raise UserError(
            f"{run_dir} was started with other {what}:\n{lines}"
            f"Resume it with the stored {what}, or use a new --run-dir."
        )


def with_history(run_dir: Path, stored: Record | None, record: Record, mesh: Mesh) -> Record:
    """Returns the record with the stored history, and a new entry if anything has changed."""
    now = environment() | {"devices": f"{mesh.size} x {mesh.devices.flat[0].device_kind}"}
    if record.plug_ins:
        now["plug_ins"] = record.plug_ins.folder
    history: list[dict[str, Any]] = [{"step": 0, **now, "changed": {}}]
    if stored:
        changed = Experiment(stored.config).differences(Experiment(record.config))
        entry = {"step": saved_steps(run_dir)[-1], **now, "changed": changed}
        if stored.reads_anew:
            entry |= {"reads_anew": stored.reads_anew, "fingerprint_before": stored.fingerprint}
        is_news = changed or stored.reads_anew or stored.history[-1] | now != stored.history[-1]
        history = [*stored.history, entry] if is_news else stored.history
    return record.model_copy(update={"history": history})
