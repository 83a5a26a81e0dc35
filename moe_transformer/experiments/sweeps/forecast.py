"""Says what a ladder will cost before it starts, and whether a rung would repeat its data."""

import collections
import json
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from moe_transformer.core.ramp import Ramp
from moe_transformer.core.registry import register
from moe_transformer.experiments.sweeps.definition import Definition
from moe_transformer.experiments.sweeps.ledger import Trial, candidate
from moe_transformer.experiments.sweeps.recipe import recipe, rung_scale
from moe_transformer.models import abstract_model, model_size
from moe_transformer.models.model import resolve

_log = logging.getLogger(__name__)
_PILOTS = 3
"""The fewest with which a rate is tuned or checked."""


class _Planned(NamedTuple):
    active: int
    flops: float
    """Of training, in its own steps."""
    epochs_per_flop: float


def forecast(
    definition: Definition,
    earlier: list[Trial],
    seconds_per_flop: Callable[[Mapping[str, Any]], float],
) -> None:
    """Of the trials that have not finished. A model that cannot be built is refused now."""
    points = [definition.grid_point(number) for number in range(definition.size() or 0)]
    done = [trial.values for trial in earlier if trial.state == "finished"]
    left = collections.defaultdict[int, list[dict[str, Any]]](list)
    for values in (values for values in points if values not in done):
        left[values["rung"]].append(values)
    if not left:
        return
    first, total = candidate(points[0]), 0.0

    def cost_of_flop(values: Mapping[str, Any]) -> float:
        return seconds_per_flop(values) if definition.equal == "seconds" else 1

    stretch = 1.0
    if definition.budget:
        stretch = definition.budget / cost_of_flop(first) / _planned(first).flops
    for rung, trials in left.items():
        candidates = {json.dumps(candidate(values)): candidate(values) for values in trials}
        leading = _planned(first | {"rung": rung})
        budget = stretch * leading.flops
        runs = len(trials) + _PILOTS * len(candidates) * (definition.tune_rate and rung < 2)
        total += runs * budget
        _log.info(
            f"rung {rung}, at scale {rung_scale(rung):g}: {runs} runs of {budget:.2g} FLOPs, with "
            f"{leading.active:,} active parameters in the first candidate"
        )
        epochs = (budget * cost_of_flop(first)) * max(
            _planned(own).epochs_per_flop / cost_of_flop(own) for own in candidates.values()
        )
        if epochs > 1:
            _log.warning(
                f"rung {rung} would read its data {epochs:.1f} times, which favours the smaller "
                "models. Use more data, or fewer rungs."
            )
    _log.info(f"the ladder takes {total:.2g} FLOPs more. A short run will say how long that is.")
    _log.info(
        f"that is about {total * seconds_per_flop(first) / 60:,.0f} minutes of steps for one "
        "worker, at the pace of the smallest rung. Larger models often do more FLOPs a second."
    )


def _planned(values: Mapping[str, Any]) -> _Planned:
    config, problem, data = recipe(values)
    config = resolve(config, register.problem[problem].sections)
    dataset, train = register.problem[problem](config, data).prepare(), config.train
    model = abstract_model(config, dataset.tokenizer.vocab_size, dataset.tasks)
    size, rows = model_size(model, train.seq_len), Ramp(train).before(train.steps)
    flops = 3 * size["flops_per_token"] * rows * train.seq_len
    return _Planned(size["params_active"], flops, dataset.epochs(rows, train.seq_len) / flops)
