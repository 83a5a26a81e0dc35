"""Lets a kernel read one layer's part of a stacked array in place.

XLA copies a slice that a custom call or a gather reads. In decoding, copying every expert and the
KV cache for each token would cost more than the arithmetic. So a loop over layers notes here where
its slices came from, and a kernel that asks can index the stacked array, which leaves the slice
unused. A kernel that does not ask gets the same result.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax import Array


class _Slice(NamedTuple):
    array: Array
    """Held, so that its id stays its own."""
    stacked: Array
    axis: int
    source: Array
    """`stacked` before any `update`."""


class _Loop(NamedTuple):
    layer: Array
    slices: dict[int, _Slice]


_LOOP = contextvars.ContextVar[Any]("loop", default=None)


@contextlib.contextmanager
def at_layer(layer: Array) -> Iterator[None]:
    """Wraps the body of a loop over layers."""
    token = _LOOP.set(_Loop(layer, {}))
    try:
        yield
    finally:
        _LOOP.reset(token)


def take(stacked: Array, axis: int, source: Array | None = None) -> Array:
    loop = _LOOP.get()
    array = jax.lax.dynamic_index_in_dim(stacked, loop.layer, axis, keepdims=False)
    loop.slices[id(array)] = _Slice(array, stacked, axis, stacked if source is None else source)
    return array


def put(stacked: Array, array: Array, axis: int) -> Array:
    """`stacked`, with `array` as this layer's part."""
    found = _find(array)
    if found and found.source is stacked:
        return found.stacked
    return jax.lax.dynamic_update_index_in_dim(stacked, array, _LOOP.get().layer, axis)


def update(array: Array, stacked: Array) -> Array:
    """The slice that follows `array`, from its origin with only this layer's part changed."""
    found = _LOOP.get().slices[id(array)]
    return take(stacked, found.axis, found.source)


def origin(*arrays: Array, axis: int = 0) -> tuple[list[Array], Array] | None:
    """The stacked arrays and the layer, if all of these are slices along `axis`."""
    found = [own.stacked for own in map(_find, arrays) if own and own.axis == axis]
    return (found, _LOOP.get().layer) if len(found) == len(arrays) else None


def operands(*arrays: Array, axis: int = 0) -> list[Array]:
    """Their `origin` or nothing, for a forward kernel. Gradients still go through the slices."""
    found = origin(*arrays, axis=axis)
    return jax.lax.stop_gradient([*found[0], found[1]]) if found else []


def _find(array: Array) -> _Slice | None:
    loop = _LOOP.get()
    return loop and loop.slices.get(id(array))
