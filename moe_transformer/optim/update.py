"""From gradients to new parameters: each array's rate, decay and penalties, and the optimizer."""

import functools
from collections.abc import Callable, Collection, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.context import fold_name, name_number
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import (
    ADD_ON,
    Arrays,
    arrays,
    is_diet,
    is_matrix,
    is_packed,
)
from moe_transformer.core.registry import is_built_in, register
from moe_transformer.models import Model
from moe_transformer.models.by_layer import LayerPaths, layer_variables
from moe_transformer.models.lora import LoRAConfig
from moe_transformer.models.rules import RulesConfig
from moe_transformer.optim.low_memory import scale_by_factored_moments, stochastic_round
from moe_transformer.optim.mup import FAN_IN_POWERS, mup_rate
from moe_transformer.optim.offload import in_pieces
from moe_transformer.optim.optimizers import WholeUpdate, is_muon_matrix, only
from moe_transformer.optim.plug_in_checks import require_usable

Factors = Mapping[str, Mapping[str, Any]]
"""By kind and path, arrays that broadcast against the stacked parameters."""


def frozen_paths(config: Experiment, model: Model) -> set[str]:
    params = layer_variables(model, nnx.Param)
    frozen = _asked_to_freeze(config, params) | {p for p, w in params.items() if is_packed(w)}
    if frozen == params.keys():
        raise UserError("rules.freeze leaves no parameter to train.")
    return frozen


def refuse_to_train_packed(config: Experiment, model: Model) -> None:
    params = layer_variables(model, nnx.Param)
    frozen = _asked_to_freeze(config, params)
    if unfrozen := [path for path, w in params.items() if is_packed(w) and path not in frozen]:
        raise UserError(
            f"{unfrozen[0]} is quantised, and cannot train. Train adapters, as with --set "
            "lora.rank=8, or first make a run of floats: moe fork --set 'rules.dtype={}'."
        )


def _asked_to_freeze(config: Experiment, paths: Collection[str]) -> set[str]:
    usual = {p: config[LoRAConfig].rank > 0 and not ADD_ON.search(p) for p in paths}
    return {
        p for p, is_so in (usual | config[RulesConfig].values("freeze", paths)).items() if is_so
    }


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
        if noisy := [p for p, std in values["noise"].items() if std and is_packed(params[p])]:
            raise UserError(f"{noisy[0]} is quantised, and takes no rules.noise.")
        # Such a matrix is frozen, so a penalty on it is only a constant.
        values = {
            k: {p: a for p, a in v.items() if not is_packed(params[p])} for k, v in values.items()
        }
        values["rate"] = {p: rates[p] * mup_rate(config, p, params[p]) for p in params}
        values["weight_decay"] = {path: rates[path] * decays[path] for path in params}
        self.factors: Factors = {kind: self._stacked(own) for kind, own in values.items()}
        """What the methods take. A step gets them as arrays, so new values compile nothing."""

    def with_noise(self, params: Arrays, factors: Factors, key: Array) -> Arrays:
        key, noisy = fold_name(key, "weight_noise"), {}
        for path, std in factors["noise"].items():
            shape = params[path].shape[params[path].ndim - self._ranks[path] :]
            noise = self._each_repeat(functools.partial(jax.random.normal, shape=shape), path, key)
            noisy[path] = params[path] + std * noise
        return params | noisy

    def penalties(self, params: Arrays, factors: Factors) -> dict[str, Any]:
        return {
            name: sum((a * f(params[p].astype(float))).sum() for p, a in factors[name].items())
            for name, f in (("l1", lambda w: w * jnp.sign(w)), ("l2", lambda w: w**2 / 2))
            if factors[name]
        }

    def rounding_keys(self, params: Arrays, key: Array) -> Arrays:
        """Returns a key for each repeat of each parameter in bfloat16, which rounds at random."""
        narrow = (path for path, array in params.items() if array.dtype == jnp.bfloat16)
        return {path: self._each_repeat(lambda key: key, path, key) for path in narrow}

    def _stacked(self, values: Mapping[str, float]) -> dict[str, Any]:
        """It leaves out the arrays of which no repeat has a value."""
        each = {p: np.full((1,) * n, values.get(p, 0), np.float32) for p, n in self._ranks.items()}
        return {
            path: array
            for path, array in self._paths.stack(each, np.stack).items()
            if values.keys() & self._paths.repeats.get(path, [path])
        }

    def _each_repeat(self, f: Callable[[Array], Array], path: str, key: Array) -> Array:
        """`f` of the key of each repeat's own path."""

        def keyed(number: Array) -> Array:
            return f(jax.random.fold_in(key, number))

        numbers = self._numbers[path]
        return (jax.vmap(keyed) if numbers.ndim else keyed)(numbers)


class Updater:
    """Its state is by stage: `direction` for the optimizer, and `diet` for diet experts.

    A stage sees each layer's own arrays, even where those are stacked.
    """

    def __init__(self, config: Experiment, model: Model, groups: ParamGroups) -> None:
        train, diet = config.train, set(layer_variables(model, is_diet))
        _require_fit(config, model, bool(diet))
        self._clip_norm, self._groups, self._paths = train.clip_norm, groups, LayerPaths(model)
        self._diet, self._optimizer = diet, register.optimizer[train.optimizer](config)
        if not is_built_in(register.optimizer[train.optimizer]):
            params = arrays(model, nnx.Param)
            taken = params.keys() - diet - frozen_paths(config, model)
            require_usable(self._optimizer, {p: params[p] for p in sorted(taken)}, self._paths)
        self._stages = {}
        if not isinstance(self._optimizer, WholeUpdate):
            self._stages["direction"] = only(lambda path, _: path not in diet, self._optimizer)
        if diet:
            factored = scale_by_factored_moments(train.beta2, train.epsilon)
            self._stages["diet"] = only(lambda path, _: path in diet, factored)

    def init(self, params: Arrays) -> dict[str, Any]:
        """Call it inside `jit`, where taking the layers apart costs nothing."""
        by_layer = self._paths.unstack(optax.tree.cast(params, jnp.float32), jnp.unstack)
        state = {name: stage.init(by_layer) for name, stage in self._stages.items()}
        if isinstance(self._optimizer, WholeUpdate):
            zero = jnp.zeros(())
            state["direction"] = {
                path: self._optimizer.of_array(path, zero, zero).init(array)
                for path, array in by_layer.items()
                if path not in self._diet
            }
        return self._paths.stack(state, jnp.stack)

    def __call__(
        self,
        params: Arrays,
        grads: Arrays,
        state: dict[str, Any],
        grad_norm: Array,
        rate: Array,
        factors: Factors,
        key: Array,
    ) -> tuple[Arrays, dict[str, Any]]:
        """Returns the parameters after a step, in their own dtypes, and the new state."""
        keys = self._groups.rounding_keys(params, key)
        given = grads, factors["rate"], factors["weight_decay"], keys
        update = functools.partial(self._update, grad_norm, rate)
        return in_pieces(update, self._paths, (params, state), given)

    def _update(self, grad_norm: Array, rate: Array, changing: Any, given: Any) -> Any:
        (params, state), (grads, rate_factors, decays, keys) = changing, given
        directions, wide = optax.tree.cast((grads, params), jnp.float32)
        if self._clip_norm:  # Optax's clipping would compute the norm again.
            scale = self._clip_norm / jnp.maximum(grad_norm, self._clip_norm)
            directions = optax.tree.scale(scale, directions)
        state = dict(state)
        for name, stage in self._stages.items():
            directions, state[name] = self._by_repeat(stage.update, directions, state[name], wide)
        new_params = {}
        for path, old in wide.items():
            rate_factor, decay = rate_factors[path], decays[path]
            if isinstance(self._optimizer, WholeUpdate) and path not in self._diet:
                # As in Optax, the decay is per unit of the array's own rate.
                rates = rate * rate_factor, jnp.where(rate_factor > 0, decay / rate_factor, 0)
                array_state = state["direction"][path]
                update, array_state = self._whole(path, directions[path], array_state, old, *rates)
                state["direction"] = state["direction"] | {path: array_state}
                new = old + update
            else:
                new = old - rate * (rate_factor * directions[path] + decay * old)
            if path in keys:
                rounded = jax.vmap(stochastic_round) if keys[path].ndim else stochastic_round
                new = rounded(new, keys[path])
            new_params[path] = new
        return new_params, state

    def _whole(self, path: str, *inputs: Any) -> tuple[Array, Any]:
        def update(grad: Array, state: Any, param: Array, rate: Array, decay: Array) -> Any:
            transformation = self._optimizer.of_array(path, rate.reshape(()), decay.reshape(()))
            return transformation.update(grad, state, param)

        return (jax.vmap(update) if path in self._paths.repeats else update)(*inputs)

    def _by_repeat(
        self, update: Callable[..., Any], grads: Arrays, state: Any, params: Arrays
    ) -> tuple[Arrays, Any]:
        """Calls `update` on the arrays that are not stacked, and maps it over the repeats of the
        others. So it must treat every array on its own."""
        paths, results = self._paths, []
        repeats = {path: len(paths.repeats.get(path, ())) for path in grads}
        for count in sorted(set(repeats.values())):
            inputs = paths.only((grads, state, params), {p for p in grads if repeats[p] == count})
            axes = jax.tree.map(
                lambda node: 0 if paths.is_by_path(node) else None, inputs, is_leaf=paths.is_by_path
            )
            results.append((jax.vmap(update, axes, axes[:2]) if count else update)(*inputs))
        return paths.merge((grads, state), results)


def _require_fit(config: Experiment, model: Model, has_diet: bool) -> None:
    train, params = config.train, layer_variables(model, nnx.Param)
    has_muon_matrix = any(is_muon_matrix(train, p, w.get_raw_value()) for p, w in params.items())
    if train.optimizer in ("muon", "muonh") and not has_muon_matrix:
        raise UserError(f"train.muon_matrices={train.muon_matrices.pattern} matches no matrix.")
    if has_diet and train.optimizer in ("adafactor", "sgd"):
        raise UserError(
            f"diet experts take steps of AdamW's size, and {train.optimizer}'s rate would be far "
            "too high for them. Use train.optimizer=adamw."
        )
    if config.model.parametrization != "standard" and train.optimizer not in FAN_IN_POWERS:
        raise UserError(
            f"the rates of {config.model.parametrization} are derived for train.optimizer="
            f"{', '.join(FAN_IN_POWERS)}."
        )
