"""Parameter groups: each array's rate, weight decay, noise and penalties, by the rules and muP."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.context import fold_name, name_number
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import ADD_ON, Arrays, WeightParam, is_matrix
from moe_transformer.models import Model
from moe_transformer.models.by_layer import LayerPaths, layer_variables
from moe_transformer.models.lora import LoRAConfig
from moe_transformer.models.rules import RulesConfig
from moe_transformer.models.settings import ModelConfig
from moe_transformer.optim.low_memory import stochastic_round

Factors = Mapping[str, Mapping[str, Any]]
"""By kind and path, arrays that broadcast against the stacked parameters."""


def frozen_paths(config: Experiment, model: Model) -> set[str]:
    params = layer_variables(model, nnx.Param)
    usual = {p: config[LoRAConfig].rank > 0 and not ADD_ON.search(p) for p in params}
    frozen = {
        p for p, is_so in (usual | config[RulesConfig].values("freeze", params)).items() if is_so
    }
    if frozen == params.keys():
        raise UserError("rules.freeze leaves no parameter to train.")
    return frozen


def frozen_buffers(config: Experiment, model: Model, frozen: Container[str]) -> set[str]:
    """Under LoRA, state without a gradient moves only in a module whose own parameters train."""
    if not config[LoRAConfig].rank:
        return set()
    thawed = {p.rpartition("/")[0] for p in layer_variables(model, nnx.Param) if p not in frozen}
    buffers = layer_variables(model, nnx.Not(nnx.Param))
    return {p for p in buffers if p.rpartition("/")[0] not in thawed and not ADD_ON.search(p)}


class ParamGroups:
    """Each layer may have values of its own. The methods work on stacked parameters."""

    def __init__(self, config: Experiment, model: Model) -> None:
        paths = LayerPaths(model)
        rules, params = config[RulesConfig], layer_variables(model, nnx.Param)
        self._paths, self._ranks = paths, {p: w.get_raw_value().ndim for p, w in params.items()}
        self._numbers = paths.stack({path: name_number(path) for path in params}, np.stack)

        rates = dict.fromkeys(params, 1) | rules.values("learning_rate", params)
        decays = {p: config.train.weight_decay * is_matrix(p, n) for p, n in self._ranks.items()}
        decays |= rules.values("weight_decay", params)
        values = {name: rules.values(name, params) for name in ("l1", "l2", "noise")}
        values["rate"] = {p: rates[p] * _mup_rate(config[ModelConfig], params[p]) for p in params}
        values["weight_decay"] = {path: rates[path] * decays[path] for path in params}
        self.factors: Factors = {kind: self._stacked(own) for kind, own in values.items()}
        """What the methods take. A step gets them as arrays, so new values compile nothing."""

    def with_noise(self, params: Arrays, factors: Factors, key: Array) -> Arrays:
        key, noisy = fold_name(key, "weight_noise"), {}
        for path, std in factors["noise"].items():
            shape = params[path].shape[params[path].ndim - self._ranks[path] :]
            noise = self._each_repeat(lambda k, s=shape: jax.random.normal(k, s), path, key)
            noisy[path] = params[path] + std * noise
        return params | noisy

    def penalties(self, params: Arrays, factors: Factors) -> dict[str, Any]:
        return {
            name: sum((a * f(params[p].astype(float))).sum() for p, a in factors[name].items())
            for name, f in (("l1", lambda w: w * jnp.sign(w)), ("l2", lambda w: w**2 / 2))
            if factors[name]
        }

    def rounded(self, path: str, values: Array, dtype: Any, key: Array) -> Array:
        """Returns float32 values in a parameter's dtype. Rounding to bfloat16 is stochastic."""
        if dtype != jnp.bfloat16:
            return values
        return self._each_repeat(lambda key, a: stochastic_round(a, key), path, key, values)

    def _stacked(self, values: Mapping[str, float]) -> dict[str, Any]:
        """It leaves out the arrays of which no repeat has a value."""
        each = {p: np.full((1,) * n, values.get(p, 0), np.float32) for p, n in self._ranks.items()}
        return {
            path: array
            for path, array in self._paths.stack(each, np.stack).items()
            if values.keys() & self._paths.repeats.get(path, [path])
        }

    def _each_repeat(self, f: Callable[..., Array], path: str, key: Array, *more: Array) -> Array:
        """`f(key, *more)`, with the key of each repeat's own path."""

        def keyed(number: Array, *more: Array) -> Array:
            return f(jax.random.fold_in(key, number), *more)

        numbers = self._numbers[path]
        return (jax.vmap(keyed) if numbers.ndim else keyed)(numbers, *more)


def _mup_rate(config: ModelConfig, w: nnx.Variable) -> float:
    """muP for Adam (Yang et al., 2022): a step changes each output as much at any width."""
    if config.parametrization == "standard" or not isinstance(w, WeightParam):
        return 1
    if "vocab" in w.axes:
        return config.table_scale / w.multiplier
    return (1 if w.lookup else min(1, config.base_width / w.fan_in)) / w.multiplier
