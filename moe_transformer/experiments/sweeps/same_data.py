"""Holds a sweep's trials to the data that the earlier ones read, and to the code that they ran."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.data.tokenizers.tokenizer import ByteTokenizer, Tokenizer
from moe_transformer.experiments.sweeps.ledger import Trial
from moe_transformer.experiments.sweeps.recipe import Recipe
from moe_transformer.runs import plug_ins
from moe_transformer.runs.record import RECORD_FILE, TOKENIZER_FOLDER, Record, read_record
from moe_transformer.storage.paths import absolute, locate
from moe_transformer.training.code_probes import step_probe


def records(out: Path, trials: Iterable[Trial]) -> Iterator[Record]:
    folders = (out / trial.name for trial in trials)
    return (read_record(folder) for folder in folders if (folder / RECORD_FILE).exists())


def require_same_data(out: Path, trials: Iterable[Trial], wanted: Recipe | None = None) -> None:
    """Reads the data of `wanted`, or else of every trial so far, once for each source."""
    first: dict[Any, Record] = {}
    for record in records(out, trials):
        if not record.reads_anew:  # Its fingerprint is of another reading.
            first.setdefault(_source(_recipe(record)), record)
    for source, record in first.items():
        if wanted and source != _source(wanted):
            continue
        config, problem, data = _recipe(record)
        dataset = register.problem[problem](config, data).prepare(ByteTokenizer())
        for split in ("train", "validation"):
            if (now := dataset.fingerprint().get(split)) != (was := record.fingerprint.get(split)):
                raise UserError(
                    f"the {split} split of {dataset.name} has changed since the trials in {out} "
                    f"read it, from {was} to {now}. Restore it, or use a new --out."
                )


def require_same_plug_ins(out: Path, trials: Iterable[Trial]) -> None:
    """Looks only at the trials whose plug-ins' files have been edited since."""
    for folder in [out / t.name for t in trials if (out / t.name / RECORD_FILE).exists()]:
        record = read_record(folder)
        if record.plug_ins and not plug_ins.has_same_files(record):
            with plug_ins.naming_missing(folder, record):
                size = Tokenizer.load(folder / TOKENIZER_FOLDER).vocab_size
            probes = {**plug_ins.model_probes(record, size), **step_probe(folder, record, size)}
            plug_ins.require_same_code(folder, record, probes)


def _recipe(record: Record) -> Recipe:
    data = locate(record.data) if record.data else None
    return Recipe(Experiment(record.config), str(record.problem), data)


def _source(recipe: Recipe) -> str:
    config, problem, data = recipe
    reading = register.problem[problem](config, data).reading_settings()
    return repr((problem, data and str(absolute(data)), reading))
