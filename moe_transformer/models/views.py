"""One layer of a `Repeats`, as a module that reads and writes its slice of the stacked arrays."""

import functools
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from moe_transformer.core.errors import UserError

_M = TypeVar("_M", bound=nnx.Module)


def view(stacked: _M, repeat: int) -> _M:
    """Returns the layer with copies of its arrays. Setting one of them sets the stacked array too.

    Nothing else in it can be set, as the repeats share all but their arrays.
    """

    def sliced(_: Any, variable: nnx.Variable) -> nnx.Variable:
        kind = _writing_through(type(variable))
        part = kind.from_metadata(
            one_layer(variable.get_raw_value(), repeat), variable.get_metadata()
        )
        # It is not metadata, which a clone would have too.
        object.__setattr__(part, "_source", (variable, repeat))
        return part

    graph, state = nnx.split(stacked)
    layer = nnx.merge(graph, nnx.map_state(sliced, state))
    for _, module in list(nnx.iter_modules(layer)):
        object.__setattr__(module, "__class__", _setting_only_arrays(type(module)))
    return layer


def one_layer(stacked: Any, repeat: int) -> Any:
    """Returns `stacked[repeat]`, of an array or of the shape that stands for one."""
    if not isinstance(stacked, jax.ShapeDtypeStruct):
        return stacked[repeat]
    sharding: Any = stacked.sharding
    sharding = sharding and sharding.update(spec=jax.P(*sharding.spec[1:]))
    return jax.ShapeDtypeStruct(stacked.shape[1:], stacked.dtype, sharding=sharding)


def refuse_change(name: str) -> NoReturn:
    raise UserError(
        f"{name} cannot be replaced in one of a model's stacked layers, which share all but the "
        "values of their arrays. To give each layer a module of its own, build or load the model "
        "with model.scan_repeats above the number of layers."
    )


@functools.cache
def _writing_through(kind: Any) -> Any:
    """Returns a subclass of a type of variable."""

    def set_value(variable: Any, value: Any, **index: Any) -> None:
        kind.set_value(variable, value, **index)
        if source := getattr(variable, "_source", None):
            stacked, repeat = source
            stacked.set_value(jnp.asarray(variable.get_raw_value(), stacked.dtype), index=repeat)

    return _subclass(kind, __slots__=("_source",), set_value=set_value, set_raw_value=set_value)


@functools.cache
def _setting_only_arrays(kind: Any) -> Any:
    """Returns a subclass of a type of module."""

    def set_attribute(module: Any, name: str, value: Any) -> None:
        old = vars(module).get(name)
        if not (isinstance(old, nnx.Variable) and getattr(value, "shape", None) == old.shape):
            refuse_change(name)
        multiplier = old.get_metadata().get("multiplier", 1)
        old.set_value(value[...] if multiplier == 1 else value[...] / multiplier)

    return _subclass(kind, __setattr__=set_attribute)


def _subclass(kind: Any, **members: Any) -> Any:
    return type(kind)(kind.__name__, (kind,), {"__module__": kind.__module__, **members})
