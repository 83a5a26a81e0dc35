"""From one value for each parameter to the arguments of a training run."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from moe_transformer.core.config import Experiment, flatten, hparams
from moe_transformer.core.errors import UserError
from moe_transformer.experiments.dial import scaled_settings, stretched, valid_scale
from moe_transformer.storage.paths import locate
from moe_transformer.training.run_setup import DEFAULT_PROBLEM


class Recipe(NamedTuple):
    config: Experiment
    problem: str
    data: Path | None


def recipe(values: Mapping[str, Any]) -> Recipe:
    """A setting may be for another trial's router or objective, so none counts as given here."""
    config, problem, data = as_given(values)
    return Recipe(Experiment(config.to_dict()), problem, data)


def as_given(values: Mapping[str, Any]) -> Recipe:
    """All are settings, but for `hparams`, `problem`, `data_path`, `variant`, `scale` and `rung`.

    A `variant` is a mapping of settings that change together. A parameter of its own wins over it,
    but their scales multiply.
    """
    settings = _flat(at_scale(values))
    if not (name := settings.pop("hparams", None)):
        raise UserError("the sweep names no hparam set. Give --hparams.")
    problem, data = settings.pop("problem", DEFAULT_PROBLEM), settings.pop("data_path", None)
    config = hparams(str(name)).override(settings)
    return Recipe(config, str(problem), locate(data) if data else None)


def at_scale(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the same trial's values, with plain settings in place of any `scale` and `rung`."""
    settings = _flat(values)
    if not settings.keys() & {"scale", "rung"}:
        return dict(values)
    settings.pop("scale", None)
    scales = [own.get("scale", 1) for own in (values, values.get("variant", {}))]
    scale = math.prod(map(valid_scale, scales)) * rung_scale(settings.pop("rung", 0))
    # Without the seed, all of a candidate's trials share one count of its parameters.
    config = as_given({k: v for k, v in settings.items() if k != "train.seed"}).config
    return settings | scaled_settings(config, scale)


def as_found(values: Mapping[str, Any], found: Mapping[Any, Any]) -> dict[str, Any]:
    """With what pilots found. A warm-up and a decay that the dial planned follow the new steps."""
    if (settings := at_scale(values)) != values and "train.steps" in found:
        config = recipe(values).config
        settings |= stretched(config, found["train.steps"] / config.train.steps)
    return settings | dict(found)


def planned_rate(values: Mapping[str, Any]) -> float:
    """Before any tuning."""
    return recipe(values).config.train.learning_rate


def rung_scale(rung: int) -> float:
    """1, 1.5, 2, 3, 4, 6 and so on. Each takes several times the compute of the last."""
    return 2 ** (rung // 2) * (1.5 if rung % 2 else 1)


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(values)
    if not isinstance(variant := settings.pop("variant", {}), Mapping):
        raise UserError(f"the variant {variant} is not a mapping of settings.")
    return flatten(variant, keep_empty=True) | flatten(settings, keep_empty=True)
