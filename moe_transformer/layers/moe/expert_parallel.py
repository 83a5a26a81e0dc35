"""Runs the experts on each device's share of the tokens and of the experts."""

import dataclasses
import functools
from typing import Any

import jax
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec

from moe_transformer.core import sharding
from moe_transformer.core.parameters import Adapted, as_weight, is_packed, is_param, stored_axes
from moe_transformer.core.weights import Slice, Weight, sliced
from moe_transformer.kernels.choice import Kernels
from moe_transformer.kernels.moe.all_to_all import Peers, expert_parallel
from moe_transformer.kernels.moe.exchange import ExchangeSpec
from moe_transformer.layers.moe.experts import Expert

_UNITS = "batch", "length", "hidden"


def run_experts(
    expert: Expert,
    kernels: Kernels,
    x_BxLxD: Array,
    ids_BxLxK: Array,
    gates_BxLxK: Array,
    params: dict[str, Any],
    held_BxLxF: Array | None,
) -> tuple[Array, Array | None]:
    """Runs the experts on the current mesh. Experts stay on their devices, and tokens move.

    It also returns the hidden units that are `held` for the length of the exchange.
    """
    run = functools.partial(expert._run, kernels=kernels)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1:
        weights = jax.tree.map(as_weight, params, is_leaf=is_param)
        y_TxD = run(*_rows(x_BxLxD, ids_BxLxK, gates_BxLxK), weights)
        return y_TxD.reshape(x_BxLxD.shape), held_BxLxF

    def axes_of(param: nnx.Param) -> sharding.Axes:
        return stored_axes(param, len(param.axes))

    def spec(param: nnx.Param) -> PartitionSpec:
        return sharding.spec(axes_of(param), param.get_raw_value().shape, mesh)

    def spec_as_stored(param: nnx.Param, stored: Any) -> Any:
        if isinstance(stored, Slice):
            return Slice(PartitionSpec(None, *spec(param)), PartitionSpec())  # type: ignore[arg-type]
        return spec(param)

    def gather_width(param: nnx.Param, shard: Any) -> Any:
        """Cast first, as that halves what is sent. The transpose is a reduce-scatter."""
        axis = axes_of(param).index("width") if "width" in param.axes else None
        if axis is None or not spec(param)[axis]:
            return shard
        shard = sliced(shard) if is_packed(param) else sliced(shard).astype(x_BxLxD.dtype)
        return jax.lax.all_gather(shard, spec(param)[axis], axis=axis, tiled=True)

    # Each matrix and each adapter's half has its own axes.
    declared = jax.tree.map(_of_params, params, is_leaf=is_param)
    weights = jax.tree.map(_to_shard, params, is_leaf=is_param)
    leaves = jax.tree.leaves(declared, is_leaf=is_param)
    mesh_axes = {axis: over for p in leaves for axis, over in zip(axes_of(p), spec(p), strict=True)}
    tokens = sharding.spec(("batch", "length", None), x_BxLxD.shape, mesh)
    if mesh_axes["experts"]:
        experts_each = expert.config.num_experts // sharding.shards("experts", mesh)
        peers = Peers(mesh_axes["experts"], experts_each, expert.config.exchange_slack)
        x_shape, k = jax.ShapeDtypeStruct(x_BxLxD.shape, x_BxLxD.dtype), ids_BxLxK.shape[-1]
        exchange = kernels.of(ExchangeSpec(x_shape, tokens, k, peers, mesh, expert.config.exchange))
        peers = peers._replace(ragged=exchange == "ragged", chunks=expert.config.exchange_chunks)

    def on_a_device(x: Array, ids: Array, gates: Array, shards: Any, held: Any) -> Any:
        weights = jax.tree.map(gather_width, declared, shards, is_leaf=is_param)
        if mesh_axes["experts"]:
            y, held = expert_parallel(run, peers, *_rows(x, ids, gates), weights, held)
        else:
            y = run(*_rows(x, ids, gates), weights)
        y = jax.lax.psum(y, mesh_axes["hidden"]) if mesh_axes.get("hidden") else y
        return y.reshape(x.shape), held

    units = jax.tree.map(lambda a: sharding.spec(_UNITS, a.shape, mesh), held_BxLxF)
    shards = jax.tree.map(spec_as_stored, declared, weights, is_leaf=is_param)
    in_specs = tokens, tokens, tokens, shards, units
    on_mesh = sharding.on_each_device(on_a_device, in_specs, (tokens, units))
    return on_mesh(x_BxLxD, ids_BxLxK, gates_BxLxK, weights, held_BxLxF)


def _rows(x: Array, ids: Array, gates: Array) -> tuple[Array, Array, Array]:
    x_TxD, ids_TxK, gates_TxK = (a.reshape(-1, a.shape[-1]) for a in (x, ids, gates))
    return x_TxD, ids_TxK, gates_TxK


def _to_shard(param: Any) -> Weight:
    """Returns its `Weight`. Only decoding's `Slice` stays one, as no gradient passes through it."""
    weight = as_weight(param)
    is_cut = isinstance(weight.stored, Slice) and weight.stored.part is not None
    return dataclasses.replace(weight, stored=sliced(weight.stored)) if is_cut else weight


def _of_params(param: Any) -> Weight:
    """Returns the same tree as `_to_shard`, with the parameters in place of their arrays."""
    if isinstance(param, Adapted):
        return Weight(param.base, (param.lora_a, param.lora_b), as_weight(param).format)
    return Weight(param, None, as_weight(param).format)
