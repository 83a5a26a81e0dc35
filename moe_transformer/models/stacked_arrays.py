"""Makes a stacked array, and moves one layer in or out, on any mesh and in either memory."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core.sharding import in_memory_of


def allocated(leaf: Any) -> Array:
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    return jax.jit(_zeros, static_argnums=0, out_shardings=leaf.sharding)(leaf)


def _zeros(like: jax.ShapeDtypeStruct) -> Array:
    return in_memory_of(like, jnp.zeros(like.shape, like.dtype))


@functools.cache
def inserter(sharding: Any) -> Callable[[Array, Array, Any], Array]:
    """Returns a function that consumes a stacked array, and replaces one layer of it."""

    def insert(stacked: Array, layer: Array, repeat: Array) -> Array:
        layer = jax.device_put(layer, jax.memory.Space.Device)
        put, stages = jax.lax.dynamic_update_index_in_dim, _stages(sharding)
        if stages == 1:
            return put(stacked, in_memory_of(stacked, layer), repeat, 0)
        stage, place = divmod(repeat, len(stacked) // stages)
        by_stage = _by_stage(stacked, stages)
        is_its_stage = (jnp.arange(stages) == stage).reshape(-1, *[1] * layer.ndim)
        each = jnp.where(is_its_stage, layer, _of_each_stage(by_stage, place, sharding))
        return jax.lax.collapse(put(by_stage, in_memory_of(stacked, each), place, 1), 0, 2)

    return jax.jit(insert, donate_argnums=0, out_shardings=sharding)


@functools.cache
def slicer(sharding: Any) -> Callable[[Array, Any], Array]:
    """Returns a function that puts one layer of a stacked array on the devices."""

    def take(stacked: Array, repeat: Array) -> Array:
        stage, place = divmod(repeat, len(stacked) // (stages := _stages(sharding)))
        return _of_each_stage(_by_stage(stacked, stages), place, sharding)[stage]

    return jax.jit(take, out_shardings=jax.NamedSharding(sharding.mesh, jax.P(*sharding.spec[1:])))


def _stages(sharding: Any) -> int:
    return sharding.mesh.shape["stage"] if any(getattr(sharding, "spec", ())[:1]) else 1


def _by_stage(stacked: Array, stages: int) -> Array:
    """To index the sharded axis itself, XLA would gather all the layers, or compute on the host."""
    return stacked.reshape(stages, -1, *stacked.shape[1:])


def _of_each_stage(by_stage: Array, place: Array, sharding: Any) -> Array:
    each = jax.lax.dynamic_index_in_dim(by_stage, place, 1, keepdims=False)
    each = jax.device_put(each, jax.memory.Space.Device)
    return jax.lax.with_sharding_constraint(each, jax.NamedSharding(sharding.mesh, sharding.spec))
