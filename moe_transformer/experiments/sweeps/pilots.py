"""Finds a candidate's steps and learning rate, by runs in the sweep's folder `.pilots`.

A candidate is a trial's values without the seed. Pilots resume as any run does, so they are all
the state.
"""

import hashlib
import itertools
import json
import logging
import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock

from moe_transformer.errors import TrainingError, UserError
from moe_transformer.experiments.sweeps.definition import Definition
from moe_transformer.experiments.sweeps.recipe import recipe
from moe_transformer.runs import read_metrics
from moe_transformer.runs.early_stopping import has_ended
from moe_transformer.runs.metrics import Row
from moe_transformer.training import train

_log = logging.getLogger(__name__)
FOLDER, SHORT_STEPS, MOST_RATES = ".pilots", 40, 7
_STEPS, _RATE = "train.steps", "train.learning_rate"


class Pilots:
    def __init__(
        self, definition: Definition, out: Path, fixed: Mapping[str, Any], mesh: Any
    ) -> None:
        self._definition, self._folder, self._fixed, self._mesh = (
            definition,
            out / FOLDER,
            fixed,
            mesh,
        )

    def settings(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """What to change in a trial of these values."""
        own, found = self._candidate(values), dict[str, Any]()
        if self._definition.equal:
            found[_STEPS] = max(round(self._budget() / self._step_cost(own)), 1)
        if self._definition.tune_rate:
            found[_RATE] = self._best_rate(own | found)
        return found

    def _candidate(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in values.items() if k != "train.seed"} | dict(self._fixed)

    def _budget(self) -> float:
        if self._definition.budget:
            return self._definition.budget
        first = self._candidate(self._definition.grid_point(0))
        return self._step_cost(first) * recipe(first).config.train.steps

    def _step_cost(self, values: dict[str, Any]) -> float:
        """By a short run or, if its routing changes what a step costs, by a whole one."""
        steps = recipe(values).config.train.steps
        quick = {"train.eval_every": 0, "train.eval_batches": 1, "train.patience": 0}
        quick |= {"train.keep_best": False}
        rows = self._run(values | quick | {_STEPS: SHORT_STEPS, "train.log_every": 5})
        costs = {
            key: [(b[key] - a[key]) / (b["step"] - a["step"]) for a, b in itertools.pairwise(rows)]
            for key in ("flops", "seconds")
        }
        axis = str(self._definition.equal)
        if max(costs["flops"]) < 1.005 * min(costs["flops"]) or steps <= SHORT_STEPS:
            return (
                statistics.median(costs[axis])
                if axis == "seconds"
                else rows[-1][axis] / SHORT_STEPS
            )
        return self._run(values | quick)[-1][axis] / steps

    def _best_rate(self, values: dict[str, Any]) -> float:
        """From the set's own, by factors of 2, until both neighbours of the best are worse."""
        metric, start = self._definition.metric, recipe(values).config.train.learning_rate
        costs, best = dict[int, float](), 0
        while (new := [n for n in (best, best - 1, best + 1) if n not in costs]) and len(
            costs
        ) < MOST_RATES:
            try:
                rows = self._run(values | {_RATE: start * 2.0 ** new[0]})
                found = [row[metric.name] for row in rows if row.get(metric.name) is not None]
                if not found:
                    raise UserError(f"it logged no {metric.name}.")
                costs[new[0]] = metric.cost(found[-1])
            except TrainingError as error:
                if "not finite" not in str(error):
                    raise
                costs[new[0]] = math.inf
            best = min(costs, key=costs.__getitem__)
        if new:
            _log.warning(f"the best of {MOST_RATES} rates is at their edge: {start * 2.0**best:g}.")
        return start * 2.0**best

    def _run(self, values: Mapping[str, Any]) -> list[Row]:
        name = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]
        self._folder.mkdir(exist_ok=True)
        with filelock.FileLock(self._folder / f".{name}.lock"):
            folder = self._folder / name
            if not ((folder / "metrics.jsonl").exists() and has_ended(folder)):
                config, problem, data = recipe(values)
                _log.info(
                    f"a pilot of {config.train.steps} steps at {config.train.learning_rate:g}"
                )
                train(config, folder, problem=problem, data=data, mesh=self._mesh)
        return [row for row in read_metrics(folder) if "tokens" in row]
