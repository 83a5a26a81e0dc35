"""A run at step 0 with another's weights: a new stage, or a run as it is in memory."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_transformer.core.config import Affects, Experiment, affects
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.data import DataConfig
from moe_transformer.models import abstract_model
from moe_transformer.models.lora import LoRAConfig
from moe_transformer.models.model import require_fit, resolve
from moe_transformer.models.switches import require_switches
from moe_transformer.runs.creation import create_run
from moe_transformer.runs.folders import require_vacant
from moe_transformer.runs.plug_ins import naming_missing
from moe_transformer.runs.record import Record, environment, stored_data
from moe_transformer.runs.run import Run, source_of
from moe_transformer.runs.source import Source
from moe_transformer.runs.weights import WeightReader
from moe_transformer.storage.paths import absolute, locate, run_path

_log = logging.getLogger(__name__)
_OF_THE_DATA = "text_key", "train_files", "validation_files", "test_files"


def save(run: Run, out: str | Path) -> None:
    """Stores a run's weights and settings as they are in memory, as a new run at step 0."""
    if not isinstance(run, Run):
        raise UserError("save takes a Run, as moe.load gives. To copy a directory, use moe.fork.")
    require_vacant(out := run_path(out))
    source = source_of(run)
    _create(source, out, resolve(source.config), source.record, "saved")


def start_stage(
    source: Source,
    before: Experiment,
    out: Path,
    problem: str | None,
    data: str | Path | None,
    settings: Mapping[str, Any],
) -> None:
    """`before` is the source's config. The problem, or its data, is the source's unless given."""
    record = source.record
    if not (problem := problem or record.problem):
        raise UserError(f"{source.directory} has no problem of its own yet. Give --problem.")
    is_same = not data and problem == record.problem
    path = stored_data(record) if is_same else locate(data) if data else None
    afresh = {} if is_same else {f"data.{key}": getattr(DataConfig(), key) for key in _OF_THE_DATA}
    afresh |= {"rules.warm_start": "{}", "train.batch_ramp": "{}"}
    inherited = Experiment(before.override(afresh).to_dict())
    require_switches(config := inherited.override(settings), problem)
    with naming_missing(source.directory, record):
        kind = register.problem[problem]
    config = resolve(config, kind.sections)
    for key, (was, _) in before.differences(config).items():
        if affects(key) is Affects.TOKENIZER or key == "model.parametrization":
            raise UserError(f"{key} must stay {was}, as a stage keeps the stored weights.")
    examples = kind(config, path)
    examples.files_read()  # It refuses a path that has no data.
    require_fit(config, tasks := examples.tasks(), problem)
    fields: dict[str, Any] = {
        "problem": problem,
        "data": path and str(absolute(path)),
        "fingerprint": {},
        "tasks": [task.to_dict() for task in tasks],
    }
    _create(source, out, config, record.model_copy(update=fields), "staged")
    _log.info(
        f"{out} starts from step {source.step} of {source.directory}. "
        f"Train it with: moe train --run-dir {out}"
    )


def _create(source: Source, out: Path, config: Experiment, record: Record, how: str) -> None:
    """Trained adapters stay, unless the new settings have no place for them or another scale."""
    model = abstract_model(config, source.tokenizer.vocab_size, record.model_tasks())
    reader: WeightReader = source.weights(model)
    if config[LoRAConfig].scale != source.config[LoRAConfig].scale:
        reader = source.weights(model, merge={path for path in reader.dtypes if "/lora_" in path})
    weights = {path: a for path, a in reader.deferred().items() if path not in reader.absent}
    was = source.record
    facts: dict[str, Any] = {"step": source.step, "problem": was.problem, "data": was.data}
    if list(was.origin) == ["imported"] and not source.step and source.model is None:
        facts["of_unchanged_import"] = True  # So an exported adapter can name its base.
    fields = {
        "config": config.to_dict(),
        "history": [
            {"step": 0, **environment(), "changed": Experiment(was.config).differences(config)}
        ],
        "origin": was.derived(how, source.directory, **facts),
        "batch_source": None,
        "reads_anew": None,
    }
    create_run(out, record.model_copy(update=fields), source.tokenizer, weights)
