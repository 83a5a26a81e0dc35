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

from moe_transformer.core.errors import TrainingError, UserError
from moe_transformer.core.ramp import Ramp
from moe_transformer.experiments.finished import is_finished
from moe_transformer.experiments.sweeps.definition import Definition
from moe_transformer.experiments.sweeps.ledger import candidate
from moe_transformer.experiments.sweeps.recipe import as_found, at_scale, planned_rate, recipe
from moe_transformer.runs import read_metrics
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.runs.metrics import Row
from moe_transformer.storage.locks import locked
from moe_transformer.training import train

_log = logging.getLogger(__name__)
FOLDER, SHORT_STEPS, MOST_RATES, MOST_LENGTHS = ".pilots", 40, 7, 5
_STEPS, _RATE = "train.steps", "train.learning_rate"
_SHORT: dict[str, Any] = {_STEPS: SHORT_STEPS, "train.log_every": 5}
_QUICK: dict[str, Any] = {
    "train.eval_every": 0,
    "train.eval_batches": 1,
    "train.patience": 0,
    "train.keep_best": False,
}


class Pilots:
    def __init__(self, definition: Definition, out: Path, mesh: Any) -> None:
        self._definition, self._folder = definition, out / FOLDER
        self._mesh = mesh

    def settings(self, values: Mapping[str, Any]) -> dict[Any, Any]:
        """What to change in a trial of these values."""
        shared = candidate(values)
        rate = {_RATE: self._rate(shared)} if self._definition.tune_rate else {}
        length = self._length(values, rate)
        if length and self._definition.early_terminate:
            length |= self._intervals(shared, length[_STEPS])
        return length | rate

    def seconds_per_flop(self, values: Mapping[str, Any]) -> float:
        """Of a candidate on the first rung, by a short run."""
        rows = self._measure(at_scale({**values, "rung": 0}) | _SHORT)
        return statistics.median(_per_step(rows, "seconds")) / statistics.median(
            _per_step(rows, "flops")
        )

    def saved_steps(self) -> int:
        """Counts the steps that all the pilots have saved."""
        return sum(max(saved_steps(pilot), default=0) for pilot in self._folder.glob("[!.]*"))

    def _intervals(self, values: dict[str, Any], steps: int) -> dict[str, int]:
        """Stretches the logging with the schedule, so that a rung is at one cost for all trials."""
        planned = recipe(values).config.train
        intervals = {"train.eval_every": planned.eval_every, "train.log_every": planned.log_every}
        stretch = steps / planned.steps
        return {key: max(round(every * stretch), 1) for key, every in intervals.items() if every}

    def _budget(self, rung: int | None) -> float:
        if not (given := self._definition.budget):
            return self._cost_of_first(rung)
        return given * (self._cost_of_first(rung) / self._cost_of_first(0) if rung else 1)

    def _cost_of_first(self, rung: int | None) -> float:
        first = candidate(self._definition.grid_point(0))
        first = at_scale(first | {"rung": rung} if rung else first)
        cost, varies = self._step_cost(first)
        if varies:
            return self._measure(first)[-1][str(self._definition.equal)]
        return cost * recipe(first).config.train.steps

    def _length(self, values: Mapping[str, Any], rate: dict[str, float]) -> dict[str, Any]:
        """The steps that spend the budget. Where routing sets the cost, so do the rate and seed."""
        if not (axis := self._definition.equal):
            return {}
        shared = candidate(values)
        budget, (cost, varies) = self._budget(shared.get("rung")), self._step_cost(at_scale(shared))
        if budget < cost:
            raise UserError(f"the budget of {budget:g} {axis} is less than a step's {cost:.3g}.")
        steps, misses = round(budget / cost), dict[int, float]()
        if not varies:
            return {_STEPS: steps}
        for _ in range(MOST_LENGTHS):
            rows = [{"step": 0, axis: 0}, *self._measure(as_found(values, rate | {_STEPS: steps}))]
            misses[steps] = abs(rows[-1][axis] / budget - 1)
            if misses[steps] < 0.01:
                break
            steps = max(steps + round((budget - rows[-1][axis]) / _per_step(rows, axis)[-1]), 1)
        if (miss := min(misses.values())) > 0.02:
            _log.warning(f"the nearest of {len(misses)} lengths misses the budget by {miss:.0%}.")
        return {_STEPS: min(misses, key=misses.__getitem__)}

    def _step_cost(self, values: dict[str, Any]) -> tuple[float, bool]:
        """The mean, by a short run, and whether routing or a ramp makes the steps differ."""
        rows, planned = self._measure(values | _SHORT), recipe(values).config.train
        short = Ramp(recipe(values | _SHORT).config.train)
        rows = [row | {"step": short.before(row["step"])} for row in rows]  # So costs are a row's.
        flops = _per_step(rows, "flops")
        cost = statistics.median(_per_step(rows, str(self._definition.equal)))
        cost *= Ramp(planned).before(planned.steps) / planned.steps
        return cost, max(flops) > 1.005 * min(flops) or bool(planned.batch_ramp)

    def _rate(self, values: dict[str, Any]) -> float:
        """On a ladder, the second rung starts from the first one's best, and the rest follow it."""
        planned, rung = planned_rate(values), values.get("rung", 0)
        if rung:
            below = values | {"rung": rung - 1}
            planned *= self._rate(below) / planned_rate(below)
        return planned if rung > 1 else self._best_rate(values, planned)

    def _best_rate(self, values: dict[str, Any], start: float) -> float:
        """By factors of 2, until both neighbours of the best are worse."""
        metric = self._definition.metric
        costs, best = dict[int, float](), 0
        while (new := [n for n in (best, best - 1, best + 1) if n not in costs]) and len(
            costs
        ) < MOST_RATES:
            try:
                rate = {_RATE: start * 2.0 ** new[0]}
                rows = self._run(as_found(values, rate | self._length(values, rate)))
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

    def _measure(self, values: dict[str, Any]) -> list[Row]:
        """Runs a pilot for its cost.

        A run that resumes between two rows can only estimate the FLOPs of the routing since the
        first. So this one logs every step, and the rows that were not asked for are dropped.
        """
        if self._definition.equal != "flops":
            return self._run(values | _QUICK)
        every = recipe(values).config.train.log_every
        rows = self._run(values | _QUICK, log_each_step=True)
        return [
            row for row in rows if row["step"] in (1, rows[-1]["step"]) or not row["step"] % every
        ]

    def _run(self, values: Mapping[str, Any], *, log_each_step: bool = False) -> list[Row]:
        name = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]
        self._folder.mkdir(exist_ok=True)
        with locked(self._folder / f".{name}.lock"):
            if not is_finished(folder := self._folder / name):
                config, problem, data = recipe(values)
                config = config.override({"train.log_every": 1} if log_each_step else {})
                _log.info(
                    f"a pilot of {config.train.steps} steps at {config.train.learning_rate:g}"
                )
                train(config, folder, problem=problem, data=data, mesh=self._mesh)
        return [row for row in read_metrics(folder) if "tokens" in row]


def _per_step(rows: list[Row], axis: str) -> list[float]:
    return [(b[axis] - a[axis]) / (b["step"] - a["step"]) for a, b in itertools.pairwise(rows)]
