"""From one value for each parameter to the arguments of a training run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from moe_transformer.core.config import Experiment, flatten, hparams
from moe_transformer.core.errors import UserError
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
    """All are settings, but for `hparams`, `problem`, `data_path` and `variant`.

    A `variant` is a mapping of settings that change together. A parameter of its own wins over it.
    """
    settings = dict(values)
    if not isinstance(variant := settings.pop("variant", {}), Mapping):
        raise UserError(f"the variant {variant} is not a mapping of settings.")
    settings = flatten(variant, keep_empty=True) | flatten(settings, keep_empty=True)
    if not (name := settings.pop("hparams", None)):
        raise UserError("the sweep names no hparam set. Give --hparams.")
    problem, data = settings.pop("problem", DEFAULT_PROBLEM), settings.pop("data_path", None)
    config = hparams(str(name)).override(settings)
    return Recipe(config, str(problem), locate(data) if data else None)
