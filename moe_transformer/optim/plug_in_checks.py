"""Refuses a plug-in optimizer that the update around it would silently get wrong."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import Arrays
from moe_transformer.models.by_layer import LayerPaths, treated_unalike
from moe_transformer.optim.optimizers import WholeUpdate

_NUMBER = jax.ShapeDtypeStruct((), jnp.float32)


def require_usable(optimizer: Any, params: Arrays, paths: LayerPaths) -> None:
    """`params` are the stacked arrays that it will take, or their shapes."""
    for first, array in params.items():
        layer_paths = paths.repeats.get(first, [first])
        like = jax.ShapeDtypeStruct(array.shape[len(layer_paths) > 1 :], jnp.float32)
        if isinstance(optimizer, WholeUpdate) and _keeps_the_rate(optimizer, first, like):
            raise UserError(
                "the optimizer keeps the learning rate or the weight decay in its state, as "
                "optax.inject_hyperparams does, and would never see a later one."
            )
        if (
            len(layer_paths) > 1
            and len({_trace(optimizer, path, like) for path in layer_paths}) > 1
        ):
            raise treated_unalike(first)


def _keeps_the_rate(optimizer: WholeUpdate, path: str, like: Any) -> bool:
    def init(rate: Array, decay: Array, array: Array) -> Any:
        return optimizer.of_array(path, rate, decay).init(array)

    jaxpr = jax.make_jaxpr(init)(_NUMBER, _NUMBER, like).jaxpr
    uses_rate, uses_decay, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    return uses_rate or uses_decay


def _trace(optimizer: Any, path: str, like: Any) -> tuple[Any, ...]:
    """Returns the program of a first step on the array of this path, with its constants."""

    def step(rate: Array, decay: Array, array: Array) -> Any:
        is_whole = isinstance(optimizer, WholeUpdate)
        transformation = optimizer.of_array(path, rate, decay) if is_whole else optimizer
        arrays = array if is_whole else {path: array}
        return transformation.update(arrays, transformation.init(arrays), arrays)

    program = jax.make_jaxpr(step)(_NUMBER, _NUMBER, like)
    constants = (jax.random.key_data(c) if _is_key(c) else c for c in program.consts)
    return str(program), *(np.asarray(constant).tobytes() for constant in constants)


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jax.dtypes.prng_key)
