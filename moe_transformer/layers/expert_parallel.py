"""Runs the expert kernel on each device's share of the tokens and the experts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec

from moe_transformer import sharding
from moe_transformer.parameters import is_param


def run_experts(
    kernel: Callable[..., Array],
    x_BxLxD: Array,
    ids_BxLxK: Array,
    gates_BxLxK: Array,
    params: dict[str, Any],
) -> Array:
    """`kernel(x, ids, gates, **params)` on the current mesh. Experts stay on their devices."""

    def each(f: Callable[[nnx.Param], Any]) -> Any:
        return jax.tree.map(f, params, is_leaf=is_param)

    def local(x: Array, ids: Array, gates: Array, weights: dict[str, Any]) -> Array:
        return kernel(*(a.reshape(-1, a.shape[-1]) for a in (x, ids, gates)), **weights).reshape(
            x.shape
        )

    arguments = (x_BxLxD, ids_BxLxK, gates_BxLxK, each(lambda p: p[...]))
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1:
        return local(*arguments)

    def weight_spec(p: nnx.Param) -> PartitionSpec:
        """The kernel needs the model's width whole."""
        return sharding.spec([None if a == "width" else a for a in p.axes], p.shape, mesh)

    experts, hidden, _ = weight_spec(params["w_out"])

    def shard(x: Array, ids: Array, gates: Array, weights: dict[str, Any]) -> Array:
        if experts:
            x, ids, gates = (jax.lax.all_gather(a, experts, tiled=True) for a in (x, ids, gates))
            held = len(weights["w_out"])
            ids -= held * jax.lax.axis_index(experts)
            ids = jnp.where((ids >= 0) & (ids < held), ids, -1)
        y = local(x, ids, gates, weights)
        y = jax.lax.psum_scatter(y, experts, tiled=True) if experts else y
        return jax.lax.psum(y, hidden) if hidden else y

    tokens = sharding.spec(("batch", "length", None), x_BxLxD.shape, mesh)
    in_specs = (tokens, tokens, tokens, each(weight_spec))
    return jax.shard_map(shard, in_specs=in_specs, out_specs=tokens, check_vma=False)(*arguments)
