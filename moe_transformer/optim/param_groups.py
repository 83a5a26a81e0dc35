"""What the rules and the parametrisation do to each parameter in a step."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.config import Experiment
from moe_transformer.context import fold_name, name_number
from moe_transformer.errors import UserError
from moe_transformer.models import Model
from moe_transformer.models.folding import Folding
from moe_transformer.models.rules import RulesConfig
from moe_transformer.models.settings import ModelConfig
from moe_transformer.optim.low_memory import stochastic_round
from moe_transformer.parameters import Arrays, Weight, variables


class Treatment:
    """Its methods take and give folded parameters."""

    def __init__(self, config: Experiment, model: Model, folding: Folding) -> None:
        rules, params = config[RulesConfig], variables(model, nnx.Param)
        self._folding, self._ranks = folding, {p: w.get_raw_value().ndim for p, w in params.items()}
        self._numbers = folding.fold({path: name_number(path) for path in params}, np.stack)

        frozen = rules.values("freeze", params)
        if all(frozen.get(path) for path in params):
            raise UserError("rules.freeze leaves no parameter to train.")
        asked = rules.values("learning_rate", params)
        rates = {path: 0 if frozen.get(path) else asked.get(path, 1) for path in params}
        decays = {p: config.train.weight_decay * (rank > 1) for p, rank in self._ranks.items()}
        decays |= rules.values("weight_decay", params)
        own = config[ModelConfig]
        self._rates = self._factors({p: rates[p] * _width_rate(own, w) for p, w in params.items()})
        self._decays = self._factors({path: rates[path] * decays[path] for path in params})
        self._frozen = self._factors(frozen)
        self._l1, self._l2, self._noise = (
            self._factors(rules.values(name, params)) for name in ("l1", "l2", "noise")
        )

    def as_used(self, params: Arrays, key: Array) -> Arrays:
        """With their noise."""
        key, noisy = fold_name(key, "weight_noise"), {}
        for path, std in self._noise.items():
            shape = params[path].shape[params[path].ndim - self._ranks[path] :]
            noise = self._each_repeat(lambda k, s=shape: jax.random.normal(k, s), path, key)
            noisy[path] = params[path] + std * noise
        return params | noisy

    def penalties(self, params: Arrays) -> dict[str, Any]:
        kinds = {"l1": (self._l1, lambda w: w * jnp.sign(w)), "l2": (self._l2, lambda w: w**2 / 2)}
        return {
            name: sum((scale * f(params[p].astype(float))).sum() for p, scale in scales.items())
            for name, (scales, f) in kinds.items()
            if scales
        }

    def unfrozen(self, grads: Arrays) -> Arrays:
        """A frozen array's gradient is zero, and the compiler drops the work that only it needs."""
        return grads | {
            path: jnp.zeros_like(grads[path]) if frozen.all() else jnp.where(frozen, 0, grads[path])
            for path, frozen in self._frozen.items()
        }

    def stepped(self, params: Arrays, direction: Arrays, rate: Array, key: Array) -> Arrays:
        """After a step against `direction`, and weight decay, in their own dtypes."""
        result = {}
        for path, old in params.items():
            change = self._rates.get(path, 0) * direction[path]
            new = old - rate * (change + self._decays.get(path, 0) * old.astype(float))
            if old.dtype == jnp.bfloat16:
                new = self._each_repeat(lambda k, a: stochastic_round(a, k), path, key, new)
            result[path] = new
        return result

    def _factors(self, values: Mapping[str, float]) -> dict[str, Any]:
        """Arrays that broadcast against the folded parameters. Those of all zeros are left out."""
        each = {p: np.full((1,) * n, values.get(p, 0), np.float32) for p, n in self._ranks.items()}
        return {path: a for path, a in self._folding.fold(each, np.stack).items() if a.any()}

    def _each_repeat(self, f: Callable[..., Array], path: str, key: Array, *more: Array) -> Array:
        """`f(key, *more)`, with the key of each repeat's own path."""

        def keyed(number: Array, *more: Array) -> Array:
            return f(jax.random.fold_in(key, number), *more)

        numbers = self._numbers[path]
        return (jax.vmap(keyed) if numbers.ndim else keyed)(numbers, *more)


def _width_rate(config: ModelConfig, w: nnx.Variable) -> float:
    """muP for Adam (Yang et al., 2022): a step changes each output as much at any width."""
    if config.parametrization == "standard" or not isinstance(w, Weight):
        return 1
    if "vocab" in w.axes:
        return config.table_scale / w.multiplier
    return (1 if w.lookup else min(1, config.base_width / w.fan_in)) / w.multiplier
