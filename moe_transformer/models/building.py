"""Builds a model from a config: its modules, the form of its arrays, and their first values."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.core import packed
from moe_transformer.core.config import Experiment
from moe_transformer.core.context import fold_name
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import (
    Arrays,
    WeightParam,
    arrays,
    draw,
    is_table,
    path_of,
    rngs_from,
    shape_of,
    stored_weight,
    variables,
    with_arrays,
)
from moe_transformer.core.registry import register
from moe_transformer.core.tasks import Task
from moe_transformer.core.weights import FORMATS, PACKED
from moe_transformer.kernels.choice import Kernels
from moe_transformer.layers import Layer
from moe_transformer.models.by_layer import Keys, LayerPaths, layer_variables
from moe_transformer.models.initializers import InitConfig
from moe_transformer.models.lora import add_adapters
from moe_transformer.models.model import Model, body
from moe_transformer.models.rules import RulesConfig
from moe_transformer.models.settings import ModelConfig
from moe_transformer.models.stacking import stack_repeats


def abstract_model(
    config: Experiment, vocab_size: int, tasks: Sequence[Task] = (), stages: int = 1
) -> Model:
    """The model with shapes in place of arrays. It allocates nothing, and checks the config."""

    def build() -> Model:
        stack_repeats(model := _modules(config, vocab_size, 0, tasks), config, stages)
        return model

    model = jax.eval_shape(build)
    _initializer_names(model, config)
    return model


def build_model(
    config: Experiment, vocab_size: int, seed: int | Array = 0, tasks: Sequence[Task] = ()
) -> Model:
    """The model of `config`, freshly initialised, for `tasks` or else the body's usual one."""
    model = abstract_model(config, vocab_size, tasks)
    key = jax.random.key(seed) if isinstance(seed, int) else seed
    initial = InitialValues(model, config, vocab_size, key)
    return with_arrays(model, LayerPaths(model).fill(arrays(model), initial))


def use_kernels(model: Model, kernels: Kernels) -> None:
    """Has the built-in layers of a model that has not been traced yet take these kernels."""
    for _, part in nnx.iter_modules(model):
        if isinstance(part, Model):
            part._kernels = kernels


def try_kernels(model: nnx.Module, dtype: str) -> list[str]:
    """Calls each layer's `choose_kernel`, so that a failure shows early. Returns their names."""
    layers = (layer for _, layer in nnx.iter_modules(model) if isinstance(layer, Layer))
    return sorted({name for layer in layers if (name := layer.choose_kernel(dtype))})


class InitialValues:
    """The first values of an abstract model's arrays, by each layer's path.

    A matrix is seeded by its path, so no other part of the model can change its values. Any other
    array has the values that its layer gave it.
    """

    def __init__(
        self, model: Model, config: Experiment, vocab_size: int, key: Array, jit: Any = jax.jit
    ) -> None:
        self._matrices = layer_variables(model, WeightParam)
        self._names = _initializer_names(model, config)
        self._init = Experiment({"init": config[InitConfig].model_dump()})
        self._key, self._draw = key, jit(_draw)

        def all_but_matrices(key: Array) -> Arrays:
            return arrays(_modules(config, vocab_size, key, model.tasks), nnx.Not(WeightParam))

        self._others = functools.cache(lambda: jit(all_but_matrices)(key))

    def __getitem__(self, path: str) -> Array:
        if path not in self._matrices:
            return self._others()[path]
        w, name = self._matrices[path], self._names[path]
        stored = stored_weight(w)
        initializer, dtype = register.initializer[name], stored.dtype.name
        form = _Form(name, initializer, self._init, stored.shape, w.axes, dtype)
        values = self._draw(form, fold_name(self._key, path), np.float32(w.std / w.multiplier))
        return in_format(w, values, stored.format) if stored.is_packed else values

    def __call__(self, shapes: dict[Keys, Any]) -> dict[Keys, Array]:
        """For `LayerPaths.fill`. An array with a sharding is made in its shards."""
        values = {}
        for keys, like in shapes.items():
            if like.sharding is None:
                values[keys] = self[keys[0]]
                continue
            with jax.set_mesh(like.sharding.mesh):
                values[keys] = jax.device_put(self[keys[0]], like.sharding)
        return values


def _modules(
    config: Experiment, vocab_size: int, seed: int | Array, tasks: Sequence[Task]
) -> Model:
    """Makes the modules of each layer. It is only ever traced."""
    kind, rngs = body(config), rngs_from(seed)
    model = kind(config, vocab_size, tasks or [kind.usual_task(config)], rngs)
    if extend := getattr(register.objective[config.train.objective], "extend", None):
        extend(config, model, rngs)
    _refuse_bare_arrays(model)
    for _, table in nnx.iter_modules(model):
        if isinstance(table, nnx.Embed):
            table.embedding.set_metadata(lookup=1, active=1 / table.num_embeddings)
    params = variables(model, nnx.Param)
    for path, name in config[RulesConfig].values("dtype", params).items():
        if can_store(params[path], name):
            params[path].set_raw_value(in_format(params[path], params[path].get_raw_value(), name))
    if config[ModelConfig].parametrization == "unit":
        for matrix in variables(model, WeightParam).values():
            matrix.set_metadata(multiplier=matrix.std or matrix.fan_in**-0.5)
    add_adapters(model, config, rngs)
    return model


def can_store(param: nnx.Variable, name: str) -> bool:
    """Only a matrix of whole blocks is packed. Any other array stays as it is."""
    shape = shape_of(param)[::-1] if is_table(param) else shape_of(param)
    return name not in PACKED.values() or (isinstance(param, WeightParam) and packed.fits(shape))


def in_format(param: nnx.Variable, values: Array, name: str) -> Array:
    """Returns what the parameter stores of these values, in the format of this name."""
    return FORMATS[name].pack(values.mT if name in PACKED.values() and is_table(param) else values)


def _refuse_bare_arrays(model: Model) -> None:
    for keys, module in nnx.iter_modules(model):
        for name, value in vars(module).items():
            if isinstance(value, jax.core.Tracer):
                raise UserError(
                    f"{path_of((*keys, name))} is a bare array. Put it in an nnx.Param if it "
                    "trains, or else in an nnx.Variable."
                )


def _initializer_names(model: Model, config: Experiment) -> dict[str, str]:
    matrices = layer_variables(model, WeightParam)
    usual = {p: "normal" if w.has_own_std else config[InitConfig].kind for p, w in matrices.items()}
    return usual | config[RulesConfig].values("init", matrices)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Form:
    """All that the program which draws a matrix follows from."""

    name: str
    initializer: Callable[..., Array] = dataclasses.field(repr=False)
    config: Experiment
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    dtype: str


def _draw(form: _Form, key: Array, std: Array) -> Array:
    return draw(form.initializer, form.config, key, std, form.shape, form.axes, form.dtype)
