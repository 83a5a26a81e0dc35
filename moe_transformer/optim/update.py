"""From gradients to new parameters: clipping, the optimizer, weight decay and the rate."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import Arrays, is_diet
from moe_transformer.core.registry import register
from moe_transformer.models import Model
from moe_transformer.models.by_layer import LayerPaths, layer_variables
from moe_transformer.optim.low_memory import scale_by_factored_moments
from moe_transformer.optim.optimizers import WholeUpdate, is_muon_matrix, only
from moe_transformer.optim.param_groups import Factors, ParamGroups


class Updater:
    """Its state is by stage: `direction` for the optimizer, and `diet` for diet experts.

    A stage sees each layer's own arrays, even where those are stacked.
    """

    def __init__(self, config: Experiment, model: Model, groups: ParamGroups) -> None:
        train, diet = config.train, set(layer_variables(model, is_diet))
        _require_fit(config, model, bool(diet))
        self._clip_norm, self._groups, self._paths = train.clip_norm, groups, LayerPaths(model)
        self._diet, self._optimizer = diet, register.optimizer[train.optimizer](config)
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
        directions, wide = optax.tree.cast((grads, params), jnp.float32)
        if self._clip_norm:  # Optax's clipping would compute the norm again.
            scale = self._clip_norm / jnp.maximum(grad_norm, self._clip_norm)
            directions = optax.tree.scale(scale, directions)
        state = dict(state)
        for name, stage in self._stages.items():
            directions, state[name] = self._by_repeat(stage.update, directions, state[name], wide)
        new_params = {}
        for path, old in wide.items():
            rate_factor, decay = factors["rate"][path], factors["weight_decay"][path]
            if isinstance(self._optimizer, WholeUpdate) and path not in self._diet:
                # As in Optax, the decay is per unit of the array's own rate.
                rates = rate * rate_factor, jnp.where(rate_factor > 0, decay / rate_factor, 0)
                array_state = state["direction"][path]
                update, array_state = self._whole(path, directions[path], array_state, old, *rates)
                state["direction"] = state["direction"] | {path: array_state}
                new = old + update
            else:
                new = old - rate * (rate_factor * directions[path] + decay * old)
            new_params[path] = self._groups.rounded(path, new, params[path].dtype, key)
        return new_params, state

    def _whole(self, path: str, *arrays: Any) -> tuple[Array, Any]:
        def update(grad: Array, state: Any, param: Array, rate: Array, decay: Array) -> Any:
            transformation = self._optimizer.of_array(path, rate.reshape(()), decay.reshape(()))
            return transformation.update(grad, state, param)

        return (jax.vmap(update) if path in self._paths.repeats else update)(*arrays)

    def _by_repeat(
        self, update: Callable[..., Any], grads: Arrays, state: Any, params: Arrays
    ) -> tuple[Arrays, Any]:
        """Calls `update` on the arrays that are not stacked, and maps it over the repeats of the
        others. So it must treat every array on its own."""
        paths, results = self._paths, []
        repeats = {path: len(paths.repeats.get(path, ())) for path in grads}
        for count in sorted(set(repeats.values())):

            def of_this_count(by_path: Arrays, count: int = count) -> Arrays:
                return {path: a for path, a in by_path.items() if repeats[path] == count}

            inputs = paths.map(of_this_count, (grads, state, params))
            axes = jax.tree.map(
                lambda node: 0 if paths.is_by_path(node) else None, inputs, is_leaf=paths.is_by_path
            )
            results.append((jax.vmap(update, axes, axes[:2]) if count else update)(*inputs))

        def merge(old: Any, *new: Any) -> Any:
            if paths.is_by_path(old):
                return {path: array for part in new for path, array in part.items()}
            return new[0]

        return jax.tree.map(merge, (grads, state), *results, is_leaf=paths.is_by_path)


def _require_fit(config: Experiment, model: Model, has_diet: bool) -> None:
    train, params = config.train, layer_variables(model, nnx.Param)
    has_muon_matrix = any(is_muon_matrix(train, p, w.get_raw_value()) for p, w in params.items())
    if train.optimizer == "muon" and not has_muon_matrix:
        raise UserError(f"train.muon_matrices={train.muon_matrices.pattern} matches no matrix.")
    if has_diet and train.optimizer in ("adafactor", "sgd"):
        raise UserError(
            f"diet experts take steps of AdamW's size, and {train.optimizer}'s rate would be far "
            "too high for them. Use train.optimizer=adamw."
        )
    if config.model.parametrization != "standard" and train.optimizer != "adamw":
        raise UserError(
            f"the rates of {config.model.parametrization} are derived for train.optimizer=adamw."
        )
