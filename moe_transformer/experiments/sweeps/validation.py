"""Finds a sweep's mistakes before its first trial."""

import contextlib
import functools
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moe_transformer.core.config import Experiment, lineage
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.registry import register
from moe_transformer.data import Dataset
from moe_transformer.experiments.sweeps.definition import Definition
from moe_transformer.experiments.sweeps.parameter import Parameter
from moe_transformer.experiments.sweeps.recipe import Recipe, as_given, recipe
from moe_transformer.models.building import abstract_model
from moe_transformer.models.model import require_fit, resolve
from moe_transformer.models.switches import idle_settings, require_dense, without_switch

_log = logging.getLogger(__name__)
_ATTEMPTS = 16
_SCORES = ("loss", "accuracy", "bits_per_byte", "bits_per_dim", "perplexity", "word_perplexity")
_OTHERS = ("train/loss", "train/aux_loss", "train/grad_norm", "tokens_per_second", "seconds")


def validate(definition: Definition, *, is_new: bool = True) -> None:
    """Each listed value, and both ends and the inside of each range, must work in some trial.

    A combination that does not, such as more choices than experts, is only a failed trial.
    If the sweep `is_new`, some trial must read each setting.
    """
    parameters, rng = definition.parameters, random.Random(0)
    quantiles = [lambda: 1e-3, lambda: 1 - 1e-3, *[lambda: rng.uniform(0.01, 0.99)] * _ATTEMPTS]
    contexts = [{key: p.at(u()) for key, p in parameters.items()} for u in quantiles]
    build = functools.cache(abstract_model)
    sources: dict[Any, Any] = {}

    def attempt(values: Mapping[str, Any]) -> Recipe:
        config, problem, data = found = recipe(values)
        config = resolve(config, register.problem[problem].sections)
        if (problem, data) not in sources:
            sources[problem, data] = register.problem[problem](config, data).prepare()
        require_fit(config, tasks := sources[problem, data].tasks, problem)
        # Of `train`, a model reads only the length. So each seed and rate is not built again.
        model = Experiment(config.to_dict() | {"train": {"seq_len": config.train.seq_len}})
        built = build(model, 1, tuple(tasks))
        if is_new:
            require_dense(config, built)
        return found

    for key, parameter in parameters.items():
        if parameter.kind.endswith("log_uniform") and (parameter.min or 0) > 0:
            low, high = sorted(map(parameter.at, (1e-9, 1 - 1e-9)))
            _log.warning(
                f"{key} is drawn from {low:.5g} to {high:.5g}: {parameter.kind} takes the "
                f"logarithms of its bounds. For the bounds themselves, use {parameter.kind}_values."
            )
        for value in _probes(parameter):
            errors = []
            for context in contexts:
                try:
                    config, problem, data = attempt(context | {key: value})
                except UserError as error:
                    errors.append(error)
                else:
                    _require_metric(definition, config, sources[problem, data])
                    contexts.insert(0, contexts.pop(contexts.index(context)))
                    break
            else:
                raise errors[0]
    if is_new:
        each = [
            (key, value) for key, parameter in parameters.items() for value in _probes(parameter)
        ]
        _require_switches(
            [context | {key: value} for context in contexts for key, value in each], len(each)
        )


def _require_switches(trials: Sequence[Mapping[str, Any]], first: int) -> None:
    """Refuses a setting that is idle in one of the `first` trials, and is read in none at all."""
    idle: dict[str, str] = {}
    read: set[str] = set()
    for number, values in enumerate(trials):
        if number >= first and idle.keys() <= read:
            return
        with contextlib.suppress(UserError):
            config, problem, _ = as_given(values)
            unread = idle_settings(config, problem)
            idle |= unread if number < first else {}
            read |= lineage(config)[-1].differences(config).keys() - unread.keys()
    for key in sorted(idle.keys() - read):
        raise without_switch(key, idle[key])


def _probes(parameter: Parameter) -> Iterator[Any]:
    is_listed = isinstance(choices := parameter.choices(), list)
    yield from choices if is_listed else map(parameter.at, (1e-3, 0.37, 1 - 1e-3))


def _require_metric(definition: Definition, config: Experiment, data: Dataset) -> None:
    """A layer's own statistics, such as train/decoder/moe_0/drop_rate, are taken on trust."""
    name, splits = definition.metric.name, data.splits
    parts = [] if data.parts() == [data] else [f"{part}/" for part in data.parts_by_name()]
    own = getattr(register.objective[data.parts()[0].objective or "likelihood"], "metrics", ())
    names = ("accuracy", *own) if own else _SCORES
    scores = ["eval/loss", *(f"eval/{part}{score}" for part in parts or [""] for score in names)]
    others = [*_OTHERS, *(f"train/{score}" for score in own)]
    is_score, is_deep = name in scores, name.startswith("train/") and name.count("/") > 1
    if not (is_score or is_deep or name in others):
        raise UserError(f"training logs no metric {name}. {suggest(name, [*scores, *others])}")
    if definition.follows_metric() and not definition.metric.has_goal:
        raise UserError(
            f"it is not known whether a higher {name} is better. Under the sweep's metric, give "
            "goal: maximize or goal: minimize."
        )
    if is_score and "validation" not in splits:
        raise UserError(f"the metric {name} needs a validation split, and the data has none.")
    if is_score and definition.early_terminate and not config.train.eval_every:
        raise UserError(f"early_terminate on {name} needs train.eval_every.")
