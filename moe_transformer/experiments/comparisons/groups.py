"""Reads runs, and puts together those that differ only in their seed."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moe_transformer.core.config import Affects, Experiment, affects, flatten
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.registry import register
from moe_transformer.experiments.comparisons.sweep_terms import SweepTerms, sweep_terms
from moe_transformer.experiments.directions import higher_is_better
from moe_transformer.experiments.finished import is_finished
from moe_transformer.experiments.sweeps.ledger import LEDGER_FILE, read_ledger
from moe_transformer.runs import read_metrics
from moe_transformer.runs.record import RECORD_FILE, TOKENIZER_FOLDER, Record, read_record
from moe_transformer.runs.task_scores import read_task_scores
from moe_transformer.storage.paths import absolute, run_path

AXES = ("tokens", "flops", "seconds")
TITLES = {"tokens": "tokens", "flops": "FLOPs", "seconds": "seconds"}


@dataclasses.dataclass(frozen=True)
class Curve:
    """One run's metric, at each step that has it."""

    directory: Path
    record: Record
    values: np.ndarray
    spent: dict[str, np.ndarray]
    """By axis."""
    is_finished: bool
    options: str | None
    """If the metric is a task's of the harness, those under which it was scored."""
    higher_is_better: bool | None
    """None if nothing says."""
    sweep: SweepTerms

    @property
    def seed(self) -> int:
        return self.record.config["train"]["seed"]

    def tokenizer(self) -> Any:
        return json.loads((self.directory / TOKENIZER_FOLDER / "tokenizer.json").read_bytes())

    def settings(self) -> dict[str, Any]:
        """With what else decides its result."""
        record = self.record
        known = [name for name in record.config if name in register.section]
        # A setting that a run does not spell out has its default.
        defaults = flatten(Experiment().including(known).to_dict())
        spelled = defaults | flatten(record.config)
        settings = {k: v for k, v in spelled.items() if _has_effect(k)}
        del settings["train.seed"]
        settings["train.steps"] = self.sweep.steps or settings["train.steps"]
        for name, rule in record.config.get("rules", {}).items():  # The last pattern wins.
            settings |= {f"rules.{name} in order": ", ".join(rule)} if len(rule) > 1 else {}
        changes = [
            f"{key} was {before} up to step {entry['step']}"
            for entry in record.history
            for key, (before, _) in entry["changed"].items()
            if _has_effect(key) and entry["step"]
        ]
        changes += [
            f"the plug-ins were others up to step {entry['step']}"
            for entry in record.history
            if "accepted_in_place_of" in entry and entry["step"]
        ]
        return settings | {
            "run.problem": record.problem,
            "run.training_data": record.fingerprint.get("train"),
            "run.origin": "; ".join(f"{k} {v.get('source')}" for k, v in record.origin.items()),
            "run.changes": "; ".join(changes),
        }


def _has_effect(key: str) -> bool:
    """A setting of a plug-in that is not loaded may have any."""
    section, field, *_ = key.split(".")
    is_known = section in register.section and field in register.section[section].model_fields
    return not is_known or affects(key) is not Affects.LOGS


def read_curves(folders: Iterable[str | Path], metric: str, notes: list[str]) -> list[Curve]:
    """A folder is a run, or holds runs. What is left out goes in `notes`."""
    found = {absolute(run): run for folder in folders for run in _runs(run_path(folder), notes)}
    curves, logged, terms_in = [], set[str](), functools.cache(sweep_terms)
    for path, folder in found.items():
        record, rows = read_record(folder), []
        scored, options, direction = _task_rows(folder, metric, logged)
        for row in scored or read_metrics(folder):
            logged |= row.keys()
            if isinstance(row.get(metric), int | float) and "tokens" in row:
                rows.append({key: row[key] for key in ("step", metric, *AXES) if key in row})
        if not rows:
            notes.append(f"Left out: {folder}, which has no {metric}.")
            continue
        spent = {
            a: np.array([r[a] for r in rows], float) for a in AXES if all(a in r for r in rows)
        }
        is_whole = rows[-1]["step"] >= record.config["train"]["steps"] or not rows[-1]["step"]
        named = folder if folder.name else path
        sweep = terms_in(named.parent, metric).get(named.name, SweepTerms())
        if not scored:
            direction = sweep.higher_is_better
            direction = higher_is_better(metric) if direction is None else direction
        values = np.array([row[metric] for row in rows])
        curves.append(Curve(folder, record, values, spent, is_whole, options, direction, sweep))
    if not curves:
        hint = suggest(metric, logged) if logged else " ".join(notes)
        raise UserError(f"no run has logged {metric}. {hint}".strip())
    return curves


def _task_rows(
    folder: Path, metric: str, logged: set[str]
) -> tuple[list[Any], str | None, bool | None]:
    """Of the harness's scores, those under the latest options, with what each step had spent.

    It also returns those options, and whether the harness takes a higher score for better.
    """
    rows = read_task_scores(folder)
    logged.update(key for row in rows for key in row if key.startswith("eval/"))
    key = metric if metric.startswith("eval/") else f"eval/{metric}"
    if not (rows := [row for row in rows if key in row]):
        return [], None, None
    options = rows[-1]["options"]
    values = {row["step"]: row[key] for row in rows if row["options"] == options}
    counted = [row for row in read_metrics(folder) if "tokens" in row]
    steps = [0, *(row["step"] for row in counted)]
    spent = {
        axis: np.interp(sorted(values), steps, [0, *(row[axis] for row in counted)])
        for axis in AXES
        if all(axis in row for row in counted)
    }
    found = [
        {"step": step, metric: values[step], **{axis: own[i] for axis, own in spent.items()}}
        for i, step in enumerate(sorted(values))
    ]
    spelled = ", ".join(f"{name}={value}" for name, value in options.items())
    return found, spelled, rows[-1].get("higher_is_better", {}).get(key)


def _runs(folder: Path, notes: list[str]) -> Iterator[Path]:
    if (folder / LEDGER_FILE).exists():
        for trial in read_ledger(folder).trials:
            if trial.state == "finished":
                yield folder / trial.name
            else:
                state = {"running": "is not finished", "stopped": "was stopped early"}
                reason = state.get(trial.state) or f"failed ({str(trial.error).rstrip('.')})"
                notes.append(f"Left out: {folder / trial.name}, which {reason}.")
        return
    sweeps = [path.parent for path in sorted(folder.glob(f"*/{LEDGER_FILE}"))]
    runs = [path.parent for path in sorted(folder.glob(f"*/{RECORD_FILE}"))]
    if (folder / RECORD_FILE).exists() or not (sweeps or runs):
        yield folder
        return
    for sweep in sweeps:
        yield from _runs(sweep, notes)
    # One that was cut short would pull every budget down to its own.
    whole = [run for run in runs if is_finished(run)] or runs
    notes += (f"Left out: {run}, which is not finished." for run in runs if run not in whole)
    yield from whole


def require_comparable(curves: Sequence[Curve], metric: str) -> None:
    """A figure per byte or per word does not depend on the tokenizer."""
    first, name = curves[0], metric.rpartition("/")[2]
    if len(options := {curve.options for curve in curves}) > 1:
        shown = " and ".join(sorted(f"({own or 'none'})" for own in options))
        raise UserError(f"{metric} was scored under different options: {shown}. Score all alike.")
    if "/" not in metric or first.options is not None:  # A speed, or a task with its own data.
        return
    is_per_token = name not in ("bits_per_byte", "bits_per_dim", "word_perplexity")
    hint = " On the same validation text, --metric eval/bits_per_byte can rank them."
    for other in curves[1:]:
        ours, theirs = first.record.fingerprint, other.record.fingerprint
        start = f"{first.directory} and {other.directory} have different"
        end = f"so {metric} cannot rank them."
        if ours.get("validation") != theirs.get("validation"):
            raise UserError(f"{start} validation data, {end} Score both on one text by moe eval.")
        if is_per_token and first.tokenizer() != other.tokenizer():
            raise UserError(f"{start} tokenizers, {end}{hint}")
        if is_per_token and ours.get("train") != theirs.get("train"):
            raise UserError(f"{start} training data, {end}{hint}")


def _code(curves: Sequence[Curve]) -> Iterator[dict[str, str]]:
    """For each run, its plug-ins' source. Runs whose steps are the same program share one."""
    by_results: dict[str, dict[str, str]] = {}
    for stored in (curve.record.plug_ins for curve in curves):
        entries = stored.entries.items() if stored else ()
        code = {f"{key}.source": entry.source[:8] for key, entry in entries}
        step = stored and stored.results.get("training step")
        yield by_results.setdefault(repr((step, [*code])), code) if step else code


def by_settings(
    curves: Sequence[Curve], notes: list[str]
) -> list[tuple[dict[str, Any], list[Curve]]]:
    """Each group's runs, under the settings in which the groups differ.

    A section that only some runs use, such as one router's, is compared among those.
    """
    curves = sorted(curves, key=lambda curve: -curve.spent["tokens"][-1])  # Of twins, the longer.
    each = [curve.settings() | code for curve, code in zip(curves, _code(curves), strict=True)]
    sections = [{key.partition(".")[0] for key in settings} for settings in each]

    def differs(key: str) -> bool:
        users = (s for s, own in zip(each, sections, strict=True) if key.partition(".")[0] in own)
        return len({json.dumps(settings.get(key)) for settings in users}) > 1

    keys = [key for key in sorted({key for settings in each for key in settings}) if differs(key)]
    groups: dict[str, tuple[dict[str, Any], list[Curve]]] = {}
    for curve, settings in zip(curves, each, strict=True):
        shown = {key: settings.get(key) for key in keys}
        members = groups.setdefault(json.dumps(shown), (shown, []))[1]
        if twin := next((other for other in members if other.seed == curve.seed), None):
            notes.append(f"Left out: {curve.directory}, which repeats {twin.directory}.")
        else:
            members.append(curve)
    return list(groups.values())
