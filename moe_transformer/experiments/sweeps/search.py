"""Chooses the next trial, and stops weak ones, through Optuna.

Its study is rebuilt from the ledger each time, so the ledger is all the state.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState, create_trial

from moe_transformer.experiments.sweeps.definition import Definition
from moe_transformer.experiments.sweeps.ledger import Trial

RANDOM_TRIALS = 5
"""A Bayesian search draws this many at random first."""


def next_trial(definition: Definition, trials: Sequence[Trial]) -> Trial:
    number = len(trials)
    name = f"trial_{number:04}"
    if definition.method == "grid":
        return Trial(name=name, values=definition.grid_point(number))
    space: dict[str, Any] = {}
    for key, parameter in definition.parameters.items():
        space[key] = FloatDistribution(1e-9, 1 - 1e-9)
        if parameter.is_unordered:
            count = len(parameter.choices())
            space[key] = CategoricalDistribution([(i + 0.5) / count for i in range(count)])
    if definition.method == "random":
        study = _study(sampler=optuna.samplers.RandomSampler(seed=number))
    else:
        sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=number)
        study = _study(sampler=sampler)
        study.add_trials(_past(definition, t, space) for t in trials if t.state != "running")
    quantiles = study.ask(space).params
    values = {key: p.at(quantiles[key]) for key, p in definition.parameters.items()}
    return Trial(name=name, values=values, quantiles=quantiles)


def falls_behind(definition: Definition, rung: int, value: float, trials: Sequence[Trial]) -> bool:
    """Whether `value` is outside the best 1 / eta of those that other trials had at this rung."""
    assert definition.early_terminate
    share, cost = 100 / definition.early_terminate.eta, definition.metric.cost
    study = _study(pruner=optuna.pruners.PercentilePruner(share, n_startup_trials=1))
    for other in (cost(trial.rungs[rung]) for trial in trials if rung in trial.rungs):
        study.add_trial(create_trial(value=other, intermediate_values={rung: other}))
    (current := study.ask()).report(cost(value), rung)
    return current.should_prune()


def _past(definition: Definition, trial: Trial, space: Mapping[str, Any]) -> Any:
    """One that failed counts as worse than any other, so the search leaves its region."""
    cost = definition.metric.cost
    outcome: dict[str, Any] = {"state": TrialState.PRUNED}
    if trial.state == "finished" and trial.result is not None:
        outcome = {"value": cost(trial.result)}
    elif trial.state == "stopped":
        outcome["intermediate_values"] = {rung: cost(v) for rung, v in trial.rungs.items()}
    return create_trial(params=trial.quantiles, distributions=dict(space), **outcome)


def _study(**options: Any) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna.create_study(**options)
