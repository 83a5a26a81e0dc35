"""From --hparams, --set and --scale to a config."""

import logging
from collections.abc import Mapping
from typing import Any

from moe_transformer.core.config import Affects, Experiment, affects, hparams
from moe_transformer.runs.plug_ins import naming_missing
from moe_transformer.runs.record import Record, read_record_file
from moe_transformer.storage.paths import run_path

_log = logging.getLogger(__name__)


def stored_record(name: str) -> Record | None:
    """That which --hparams names, unless it names a set."""
    return read_record_file(run_path(name)) if name.endswith(".json") else None


def configured(name: str, changes: Mapping[str, Any], scale: float | None) -> Experiment:
    """The scale comes last, so it grows what `changes` give."""
    if record := stored_record(name):
        with naming_missing(run_path(name).parent, record):
            config = Experiment(record.config).override(changes)
    else:
        config = hparams(name).override(changes)
    if scale is None:
        return config
    from moe_transformer.experiments.dial import scaled

    return scaled(config, scale)


def warn_of_differences(record: Record) -> None:
    """Names what made a stored run, and is not in its settings."""
    if record.origin:
        _log.warning(f"that run's weights were {' and '.join(record.origin)}. These start afresh.")
    if record.batch_source:
        _log.warning(
            f"that run trained on {record.batch_source}, and this takes its problem's data."
        )
    later = {key for entry in record.history if entry["step"] for key in entry["changed"]}
    if changed := sorted(k for k in later if affects(k) not in (Affects.LOGS, Affects.METHOD)):
        _log.warning(f"{', '.join(changed)} changed during that run. This has the last values.")
