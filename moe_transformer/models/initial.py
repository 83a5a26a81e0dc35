"""Gives a model's parameters their stored form and their first values."""

import dataclasses
from collections.abc import Callable, Container
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.context import fold_name
from moe_transformer.core.parameters import Arrays, Weight, draw, variables
from moe_transformer.core.registry import register
from moe_transformer.models.initializers import InitConfig
from moe_transformer.models.rules import RulesConfig
from moe_transformer.models.settings import ModelConfig


def choose_storage(model: nnx.Module, config: Experiment) -> None:
    params = variables(model, nnx.Param)
    for path, dtype in config[RulesConfig].values("dtype", params).items():
        params[path].set_value(params[path].get_raw_value().astype(dtype))
    if config[ModelConfig].parametrization == "unit":
        for matrix in variables(model, Weight).values():
            matrix.set_metadata(multiplier=matrix.std or matrix.fan_in**-0.5)


def initializers(model: nnx.Module, config: Experiment) -> dict[str, str]:
    """By path, the name of each matrix's."""
    matrices = variables(model, Weight)
    usual = {p: "normal" if w.has_own_std else config[InitConfig].kind for p, w in matrices.items()}
    return usual | config[RulesConfig].values("init", matrices)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Form:
    """All that the program which draws a matrix follows from."""

    name: str
    initializer: Callable[..., Array] = dataclasses.field(repr=False)
    config: Experiment
    shape_axes_and_dtype: Any


def draw_matrices(
    model: nnx.Module, config: Experiment, key: Array, jit: Any, only: Container[str]
) -> Arrays:
    """Each is seeded by its path, so no other part of the model can change its values."""
    matrices, own = variables(model, Weight), Experiment({"init": config[InitConfig].model_dump()})
    drawn, program = {}, jit(_draw)
    for path, name in initializers(model, config).items():
        if path not in only:
            continue
        w, array = matrices[path], matrices[path].get_raw_value()
        form = _Form(name, register.initializer[name], own, (array.shape, w.axes, str(array.dtype)))
        drawn[path] = program(form, fold_name(key, path), np.float32(w.std / w.multiplier))
    return drawn


def _draw(form: _Form, key: Array, std: Array) -> Array:
    return draw(form.initializer, form.config, key, std, *form.shape_axes_and_dtype)
