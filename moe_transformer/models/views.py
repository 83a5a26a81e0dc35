"""One layer of a `Repeats`, as a module that reads and writes its slice of the stacked arrays."""

import functools
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from moe_transformer.core.errors import UserError

_M = TypeVar("_M", bound=nnx.Module)


def view(stacked: _M, repeat: int) -> _M:
    """Returns the layer, whose variables read and write their slices of the stacked arrays.

    Nothing else in it can be set, as the repeats share all but their arrays.
    """

    def sliced(_: Any, variable: nnx.Variable) -> nnx.Variable:
        part = _slice_of(type(variable)).from_metadata(None, variable.get_metadata())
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
def _slice_of(kind: Any) -> Any:
    """Returns a subclass of a type of variable. Flax keeps a variable's array in `_raw_value`."""

    def read(variable: Any) -> Any:
        if not (source := _source_of(variable)):
            return kind._raw_value.__get__(variable)
        stacked, repeat = source
        return one_layer(stacked.get_raw_value(), repeat)

    def write(variable: Any, value: Any) -> None:
        if not (source := _source_of(variable)):
            return kind._raw_value.__set__(variable, value)
        stacked, repeat = source
        stacked.set_value(jnp.asarray(value, stacked.dtype), index=repeat)

    def set_metadata(variable: Any, *entry: Any, **entries: Any) -> None:
        if _source_of(variable):
            refuse_change("metadata")
        kind.set_metadata(variable, *entry, **entries)

    members = {"_raw_value": property(read, write), "set_metadata": set_metadata}
    return _subclass(kind, __slots__=("_source",), **members)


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


def _source_of(variable: nnx.Variable) -> tuple[nnx.Variable, int] | None:
    """Returns its stacked variable and its repeat. A copy of a view's variable has none."""
    try:
        return object.__getattribute__(variable, "_source")
    except AttributeError:
        return None


def _subclass(kind: Any, **members: Any) -> Any:
    return type(kind)(kind.__name__, (kind,), {"__module__": kind.__module__, **members})
