"""Which all-to-all takes tokens to their experts: the measured winner, or one that surely works."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from moe_transformer.core import sharding
from moe_transformer.kernels import choices
from moe_transformer.kernels.contest import Contest
from moe_transformer.kernels.moe.all_to_all import Peers, expert_parallel


def selected_peers(name: str, peers: Peers, tokens: PartitionSpec, x: Array, k: int) -> Peers:
    """For activations `x` [B, L, D] that are sharded as `tokens`. `name` is `moe.exchange`."""
    mesh, device = jax.sharding.get_abstract_mesh(), sharding.target_device()
    case = (
        f"exchange: {x.dtype} {list(x.shape)}, {k} choices, {peers.experts_each} experts each, "
        f"slack {peers.slack}, on {sharding.mesh_text(mesh.shape)} of {device.kind}"
    )
    names = ["ragged", "padded"] if name == "auto" else [name]
    contest = functools.partial(_contest, names, peers, tokens, x.shape, x.dtype, k)
    if (measured := choices.chosen(case, contest)) in names:
        name = str(measured)
    elif name == "auto":
        # GPUs need peer access or symmetric memory, and v5e slices above 16 chips refuse it.
        is_refused = device.kind in ("TPU v5 lite", "TPU v5e") and mesh.size > 16
        is_doubtful = device.platform == "gpu" or is_refused or choices.known_fault("ragged")
        name = "padded" if is_doubtful else "ragged"
    return peers._replace(ragged=name == "ragged")


def _contest(
    names: list[str],
    peers: Peers,
    tokens: PartitionSpec,
    shape: tuple[int, ...],
    dtype: Any,
    k: int,
) -> Contest:
    """Expert e multiplies by e + 1, so a token that goes astray shows."""
    mesh = jax.sharding.get_abstract_mesh()
    experts = peers.experts_each * sharding.shards("experts", mesh)

    def inputs(key: Array) -> tuple[Any, ...]:
        keys, choices = jax.random.split(key, 3), (*shape[:2], k)
        x, gates = jax.random.normal(keys[0], shape, dtype), jax.random.uniform(keys[1], choices)
        arrays = x, jax.random.randint(keys[2], choices, 0, experts), gates
        return jax.lax.with_sharding_constraint(arrays, tokens)

    def scaled(x: Array, ids: Array, gates: Array, first: Any = 0) -> Array:
        factors = jnp.where(ids < 0, 0, gates * (first + ids + 1) / experts)
        return (x * factors.sum(-1, keepdims=True)).astype(x.dtype)

    def exchanged(ragged: bool, x: Array, ids: Array, gates: Array) -> Array:
        first = jnp.float32(jax.lax.axis_index(peers.axes) * peers.experts_each)
        flat = (a.reshape(-1, a.shape[-1]) for a in (x, ids, gates))
        y = expert_parallel(scaled, peers._replace(ragged=ragged), *flat, first)  # type: ignore
        return y.reshape(x.shape)

    specs: Any = {"in_specs": tokens, "out_specs": tokens, "check_vma": False}
    runs: Any = {
        name: jax.shard_map(functools.partial(exchanged, name == "ragged"), **specs)
        for name in names
    }
    return Contest(runs, scaled, inputs, on_mesh=True)
