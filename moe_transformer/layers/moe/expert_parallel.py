"""Runs the expert kernel on each device's share of the tokens and the experts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec

from moe_transformer.core import sharding
from moe_transformer.core.parameters import is_param
from moe_transformer.kernels.moe.all_to_all import Peers, expert_parallel
from moe_transformer.kernels.moe.exchange import selected_peers


def run_experts(
    kernel: Callable[..., Array],
    x_BxLxD: Array,
    ids_BxLxK: Array,
    gates_BxLxK: Array,
    params: dict[str, Any],
    *,
    slack: float,
    exchange: str,
) -> Array:
    """`kernel(x, ids, gates, **params)` on the current mesh. Experts stay on their devices."""

    def each(f: Callable[..., Any], *more: Any) -> Any:
        return jax.tree.map(f, params, *more, is_leaf=is_param)

    def local(x: Array, ids: Array, gates: Array, weights: dict[str, Any]) -> Array:
        return kernel(x, ids, gates, **weights)

    def flat(run: Callable[..., Array], x: Array, ids: Array, gates: Array, weights: Any) -> Array:
        x_TxD, ids_TxK, gates_TxK = (a.reshape(-1, a.shape[-1]) for a in (x, ids, gates))
        return run(x_TxD, ids_TxK, gates_TxK, weights).reshape(x.shape)

    arguments = (x_BxLxD, ids_BxLxK, gates_BxLxK, each(lambda p: p[...]))
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1:
        return flat(local, *arguments)

    def spec(p: nnx.Param) -> PartitionSpec:
        return sharding.spec(p.axes, p.shape, mesh)

    def gather_width(p: nnx.Param, w: Array) -> Array:
        """Cast first, as that halves what is sent. The transpose is a reduce-scatter."""
        if "width" not in p.axes or not (over := spec(p)[axis := p.axes.index("width")]):
            return w
        return jax.lax.all_gather(w.astype(x_BxLxD.dtype), over, axis=axis, tiled=True)

    leaves = jax.tree.leaves(params, is_leaf=is_param)
    mesh_axes = {axis: over for p in leaves for axis, over in zip(p.axes, spec(p), strict=True)}
    experts, hidden = mesh_axes["experts"], mesh_axes.get("hidden")
    tokens, run = sharding.spec(("batch", "length", None), x_BxLxD.shape, mesh), local
    if experts:
        peers = Peers(experts, leaves[0].shape[0] // sharding.shards("experts", mesh), slack)
        peers = selected_peers(exchange, peers, tokens, x_BxLxD, ids_BxLxK.shape[-1])
        run = partial(expert_parallel, local, peers)

    def shard(x: Array, ids: Array, gates: Array, weights: dict[str, Any]) -> Array:
        y = flat(run, x, ids, gates, each(gather_width, weights))
        return jax.lax.psum(y, hidden) if hidden else y

    in_specs = (tokens, tokens, tokens, each(spec))
    return jax.shard_map(shard, in_specs=in_specs, out_specs=tokens, check_vma=False)(*arguments)
