"""A ladder's candidates against its baseline, rung by rung. Arrays are `[rungs, seeds]`."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_transformer.core.config import flatten
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.experiments.comparisons import multipliers
from moe_transformer.experiments.comparisons.comparison import (
    Estimate,
    is_maximized,
    judge,
    mixed_devices,
)
from moe_transformer.experiments.comparisons.groups import Curve, read_curves, require_comparable
from moe_transformer.experiments.comparisons.intervals import margin
from moe_transformer.experiments.comparisons.multipliers import Factor, Results
from moe_transformer.experiments.sweeps.definition import Definition, parse_definition
from moe_transformer.experiments.sweeps.ledger import LEDGER_FILE, Trial, candidate, read_ledger
from moe_transformer.experiments.sweeps.recipe import rung_scale
from moe_transformer.storage.paths import absolute, run_path

COSTS = "flops", "seconds"


@dataclasses.dataclass
class Entry:
    """A candidate on one rung."""

    candidate: int
    """Its number, from 1."""
    runs: list[str]
    params_active: int
    learning_rate: float
    spent: dict[str, float]
    """The seeds' mean `flops` and `seconds`."""
    validation: float
    result: Estimate
    """On the ladder's `split`, with its paired difference from the baseline."""
    multipliers: dict[str, Factor | None]
    """By axis: what the baseline would take for this result, over what this took."""
    is_extrapolated: bool = False
    """Whether the result is beyond those of all the baseline's rungs."""


@dataclasses.dataclass
class Rung:
    scale: float
    baseline: int | None
    """The number of the candidate that the others are measured by here."""
    entries: list[Entry]
    """The best on the validation split comes first."""


@dataclasses.dataclass
class Candidate:
    label: str
    values: dict[str, Any]
    """Those in which the candidates differ."""
    trend: Factor | None = None
    """What ten times the FLOPs do to its multiplier in FLOPs."""
    verdict: str = "baseline"
    """Or that its gain `grows`, `holds` or `shrinks`, or that the runs `cannot tell`."""


@dataclasses.dataclass
class Ladder:
    metric: str
    split: str
    """`test` if every run has that score, and else `validation`."""
    candidates: list[Candidate]
    rungs: list[Rung]
    notes: list[str]


class _Run(NamedTuple):
    trial: Trial
    curve: Curve


_Cells = Mapping[tuple[int, int], list[_Run]]
"""By a candidate's index and the rung, its runs in the order of the seeds."""


def is_ladder(folder: str | Path) -> bool:
    path = run_path(folder)
    return (path / LEDGER_FILE).exists() and bool(read_ledger(path).definition.get("ladder"))


def compare_ladder(
    out: str | Path,
    *,
    metric: str = "eval/loss",
    baseline: str | Path | None = None,
    maximize: bool = False,
    minimize: bool = False,
) -> Ladder:
    """Of the folder of a sweep with a `ladder`.

    `baseline` is a run of the candidate to measure the others by. By default that is, on each rung,
    the dense twin that is best on the validation split, and else the first candidate.
    """
    if not is_ladder(folder := run_path(out)):
        raise UserError(f"{out} is not the folder of a sweep with --ladder.")
    ledger, notes = read_ledger(folder), list[str]()
    definition = parse_definition(ledger.definition, str(folder / LEDGER_FILE))
    curves = {curve.directory.name: curve for curve in read_curves([folder], metric, notes)}
    require_comparable(list(curves.values()), metric)
    sign = -1 if is_maximized(list(curves.values()), metric, maximize, minimize) else 1
    candidates, cells = _cells(definition, ledger.trials, curves, notes)
    key = metric.removeprefix("eval/")
    is_tested = all(key in run.trial.test for runs in cells.values() for run in runs)
    if is_tested and len({curve.record.fingerprint.get("test") for curve in curves.values()}) > 1:
        notes.append("The test split changed between these runs, so it is not used.")
        is_tested = False
    notes += mixed_devices(curves.values())
    count = 1 + max(rung for _, rung in cells)
    eligible = _baselines(cells, baseline)

    def best_baseline(rung: int) -> int | None:
        present = (index for index in eligible if (index, rung) in cells)
        return min(present, key=lambda index: sign * _validation(cells[index, rung]), default=None)

    bases = [best_baseline(rung) for rung in range(count)]

    def score(run: _Run) -> float:
        return run.trial.test[key] if is_tested else float(run.curve.values[-1])

    def results(indices: Sequence[int | None], axis: str) -> Results:
        found = np.full((2, count, len(next(iter(cells.values())))), np.nan)
        for rung, index in enumerate(indices):
            if runs := cells.get((index, rung)):  # type: ignore[arg-type]
                found[:, rung] = [*map(score, runs)], [r.curve.spent[axis][-1] for r in runs]
        return Results(*found)

    base = {axis: results(bases, axis) for axis in COSTS}
    if not (has_curve := multipliers.has_curve(base["flops"], sign)):
        notes.append("A multiplier needs a baseline that improves over two or more rungs.")
    elif count < 3:
        notes.append("A trend needs three rungs.")
    rungs = [Rung(rung_scale(r), None if i is None else i + 1, []) for r, i in enumerate(bases)]
    for index, own in enumerate(candidates):
        mine = {axis: results([index] * count, axis) for axis in COSTS}
        gains = {a: multipliers.multipliers(mine[a], base[a]) for a in COSTS if has_curve}
        if index not in eligible:
            own.trend = multipliers.trend(mine["flops"], base["flops"]) if has_curve else None
            own.verdict = multipliers.verdict(own.trend)
        for r in (r for r in range(count) if (index, r) in cells):
            entry = _entry(index, cells[index, r], mine["flops"].values[r])
            if index != bases[r]:
                runs = cells.get((bases[r], r))  # type: ignore[arg-type]
                theirs = _estimate(runs, base["flops"].values[r]) if runs else None
                judge(entry.result, theirs, sign)
                entry.multipliers = {axis: gain[r] for axis, gain in gains.items()}
                reached = base["flops"].values.mean(1)
                entry.is_extrapolated = has_curve and not (
                    np.nanmin(reached) <= entry.result.mean <= np.nanmax(reached)
                )
            rungs[r].entries.append(entry)
    for rung in rungs:
        rung.entries.sort(key=lambda entry: sign * entry.validation)
    notes = [*_transfers(candidates, cells), *notes] if definition.tune_rate else notes
    return Ladder(metric, "test" if is_tested else "validation", candidates, rungs, notes)


def relabelled(ladder: Ladder, labels: Mapping[str, str]) -> Ladder:
    """`labels` are by a candidate's number, or `metric`."""
    known = ["metric", *(str(number + 1) for number in range(len(ladder.candidates)))]
    for key in labels.keys() - known:
        raise UserError(
            f"--label {key}: use a candidate's number, or metric. {suggest(key, known)}"
        )
    candidates = [
        dataclasses.replace(own, label=labels.get(str(number), own.label))
        for number, own in enumerate(ladder.candidates, 1)
    ]
    metric = labels.get("metric", ladder.metric)
    return dataclasses.replace(ladder, metric=metric, candidates=candidates)


def _cells(
    definition: Definition, trials: Sequence[Trial], curves: Mapping[str, Curve], notes: list[str]
) -> tuple[list[Candidate], _Cells]:
    """A candidate counts on a rung once it has all the seeds."""
    indices, candidates = dict[str, int](), list[Candidate]()
    cells = dict[tuple[int, int], list[_Run]]()
    for trial in trials:
        values = definition.varied(candidate(trial.values))
        rung = values.pop("rung")
        if (name := json.dumps(values)) not in indices:
            indices[name] = len(candidates)
            candidates.append(Candidate(_label(values), values))
        if curve := curves.get(trial.name):
            cells.setdefault((indices[name], rung), []).append(_Run(trial, curve))
    seeds = sorted({curve.seed for curve in curves.values()})
    for (index, rung), runs in list(cells.items()):
        runs.sort(key=lambda run: run.curve.seed)
        if [run.curve.seed for run in runs] != seeds:
            notes.append(f"Left out: candidate {index + 1} on rung {rung}, which lacks a seed.")
            del cells[index, rung]
    if not cells:
        raise UserError("no candidate has finished a rung at all its seeds.")
    if len(seeds) == 1:
        notes.append("One seed gives no intervals. Give train.seed several values.")
    return candidates, cells


def _label(values: Mapping[str, Any]) -> str:
    settings = {key.removeprefix("variant."): value for key, value in flatten(values).items()}
    texts = (f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in settings.items())
    return ", ".join(texts) or "the set"


def _baselines(cells: _Cells, chosen: str | Path | None) -> list[int]:
    """The indices of the candidates that may be the baseline."""
    if chosen is None:
        twins = (
            i for (i, _), runs in cells.items() if runs[0].curve.settings().get("moe.dense_twin")
        )
        return sorted(set(twins)) or [0]
    for (index, _), runs in cells.items():
        if absolute(run_path(chosen)) in (absolute(run.curve.directory) for run in runs):
            return [index]
    raise UserError(f"--baseline {chosen} is not one of the runs that are compared.")


def _validation(runs: Sequence[_Run]) -> float:
    return float(np.mean([run.curve.values[-1] for run in runs]))


def _estimate(runs: Sequence[_Run], values: np.ndarray) -> Estimate:
    seeds = [run.curve.seed for run in runs]
    return Estimate(
        values.tolist(), float(values.mean()), margin(values.tolist()), False, seeds=seeds
    )


def _entry(index: int, runs: Sequence[_Run], values: np.ndarray) -> Entry:
    record = runs[0].curve.record
    return Entry(
        index + 1,
        [str(run.curve.directory) for run in runs],
        record.size["params_active"],
        record.config["train"]["learning_rate"],
        {axis: float(np.mean([run.curve.spent[axis][-1] for run in runs])) for axis in COSTS},
        _validation(runs),
        _estimate(runs, values),
        {},
    )


def _transfers(candidates: Sequence[Candidate], cells: _Cells) -> Iterator[str]:
    """How far the second rung's best rate was from where the first one's pointed."""
    moves = {}
    for index in (i for i in range(len(candidates)) if (i, 0) in cells and (i, 1) in cells):
        first, second = (cells[index, rung][0].curve.record.config["train"] for rung in (0, 1))
        expected = (second["batch_size"] / first["batch_size"]) ** 0.5
        moves[index + 1] = second["learning_rate"] / first["learning_rate"] / expected
    for number, move in moves.items():
        if abs(math.log2(move)) > 1.5:
            yield (
                f"The rate of candidate {number} did not transfer: on rung 1, {move:.2g} times as "
                "much was best. Its higher rungs may be mistuned."
            )
    if moves and all(abs(math.log2(move)) < 1.5 for move in moves.values()):
        yield "Each best rate transferred from rung 0 to rung 1, within a factor of 2."
