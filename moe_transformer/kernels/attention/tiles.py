"""Flash attention in plain JAX: it visits only the tiles that a span touches, and stores none.

Query tiles are sorted by how many key tiles they need and run in batches, so that a batch's loop
is about as long as each of its tiles needs. Q counts batches and P the tiles in one.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from moe_transformer.core import sharding
from moe_transformer.kernels.attention.blocks import block_attention
from moe_transformer.kernels.attention.softmax import (
    Attended,
    Keys,
    Queries,
    Running,
    Scoring,
    absorb,
    as_cotangents,
    for_pull_back,
    normalized,
    nothing_seen,
    pull_back,
)

CPU_SCORES, ACCELERATOR_SCORES = 2**18, 2**23
"""The scores of one step: few enough for a CPU's cache, and enough to fill an accelerator."""


class Walk(NamedTuple):
    """For each query tile: where its stream's key tiles start, and which of them it needs."""

    base: Array
    first: Array
    steps: Array


def tiled_attention(
    queries: Queries, keys: Keys, scoring: Scoring, halo: tuple[int, int] | None = None
) -> Attended:
    """For arrays that start [B, G]. Each device walks its own streams and its share of the queries.

    It gathers their keys, unless no query sees beyond `halo` slots behind and ahead of its own.
    """
    mesh = jax.sharding.get_abstract_mesh()
    attend = partial(_attend, scoring)
    # A GPU waits for the host at each turn of a loop whose length depends on the data.
    if halo and sharding.target_device().platform == "gpu" and sharding.shards("length", mesh) == 1:
        attend = partial(block_attention, scoring, halo)
    if mesh.size <= 1:
        return attend(queries, keys)
    query_spec = sharding.spec(("batch", "heads", "length"), queries.start.shape, mesh)
    slots, pieces = keys.vectors.shape[2], sharding.shards("length", mesh)
    key_spec = PartitionSpec(*query_spec[:2])
    if halo and query_spec[2] and slots % pieces == 0 and max(halo) <= slots // pieces:
        key_spec, attend = query_spec, partial(_with_halos, attend, query_spec[2], *halo)
    return sharding.on_each_device(attend, (query_spec, key_spec), query_spec)(queries, keys)


def _with_halos(
    attend: Any, axes: Any, behind: int, ahead: int, queries: Queries, keys: Keys
) -> Attended:
    """Borrows the edges of the neighbouring devices' keys."""
    widened = partial(sharding.with_halos, axis=2, mesh_axes=axes, behind=behind, ahead=ahead)
    first = lax.axis_index(axes) * keys.vectors.shape[2] - behind
    queries = queries._replace(start=queries.start - first, stop=queries.stop - first)
    return attend(queries, jax.tree.map(widened, keys))


def plan(start_MxR: Array, stop_MxR: Array, tile: int) -> tuple[Array, Array]:
    """The first key tile that each query tile needs, and how many it needs."""
    live_MxR = stop_MxR > start_MxR
    last_M = -(-stop_MxR.max(-1, where=live_MxR, initial=0) // tile)
    first_M = jnp.where(live_MxR, start_MxR // tile, last_M[..., None]).min(-1)
    return first_M, last_M - first_M


def _attend(scoring: Scoring, queries: Queries, keys: Keys) -> Attended:
    batch, heads, length = queries.start.shape
    rows, streams = min(scoring.tile, length), batch * heads
    queries, keys = _cut(queries, rows), _cut(keys, scoring.tile)
    tiles = len(queries.start)
    base_M = jnp.arange(tiles) // (tiles // streams) * (len(keys.vectors) // streams)
    walk = Walk(base_M, *plan(queries.start, queries.stop, scoring.tile))

    scores = CPU_SCORES if sharding.on_cpu() else ACCELERATOR_SCORES
    batches = -(-tiles * rows * scoring.tile // scores)
    order_M = jnp.argsort(-walk.steps)

    def batched(a: Array) -> Array:
        return _pad(a[order_M], 0, batches).reshape(batches, -1, *a.shape[1:])

    def restored(a: Array) -> Array:
        a = a.reshape(-1, *a.shape[2:])[jnp.argsort(order_M)]
        return a.reshape(batch, heads, -1, *a.shape[2:])[:, :, :length]

    attended = _sweep(scoring, *jax.tree.map(batched, (walk, queries)), keys)
    return jax.tree.map(restored, attended)


def _pad(a: Array, axis: int, multiple: int) -> Array:
    """Zeros, which as a span are empty."""
    return jnp.pad(a, [(0, -size % multiple * (i == axis)) for i, size in enumerate(a.shape)])


def _cut(arrays: Any, rows: int) -> Any:
    return jax.tree.map(lambda a: _pad(a, 2, rows).reshape(-1, rows, *a.shape[3:]), arrays)


def _step(i: Array, walk: Walk, queries: Queries, keys: Keys) -> tuple[Array, Keys, Array]:
    """The i-th key tile of each query tile: its index, its arrays, and who sees what."""
    rows = keys.vectors.shape[1]
    index_P = walk.base + jnp.where(i < walk.steps, walk.first + i, 0)
    slots_PxR = (walk.first + i)[:, None] * rows + jnp.arange(rows)
    block = jax.tree.map(lambda a: a.at[index_P].get(mode="promise_in_bounds"), keys)
    return index_P, block, queries.sees(slots_PxR)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sweep(scoring: Scoring, walks: Walk, all_queries: Queries, keys: Keys) -> Attended:
    def run(batch: tuple[Walk, Queries]) -> Attended:
        walk, queries = batch

        def add(i: Array, running: Running) -> Running:
            return absorb(running, queries, *_step(i, walk, queries, keys)[1:], scoring)

        return normalized(*lax.fori_loop(0, walk.steps.max(), add, nothing_seen(queries, keys)))

    return lax.map(run, (walks, all_queries))


def _sweep_and_save(scoring: Scoring, *inputs: Any) -> tuple[Attended, Any]:
    attended = _sweep(scoring, *inputs)
    return attended, (*inputs, attended)


def _sweep_back(scoring: Scoring, saved: Any, cotangents: Attended) -> tuple[None, Queries, Keys]:
    walks, all_queries, keys, attended = saved

    def run(d_keys: tuple[Array, Array], batch: Any) -> tuple[Any, Array]:
        walk, queries, outputs = batch

        def add(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            index_P, block, visible = _step(i, walk, queries, keys)
            dq, dk, dv = pull_back(outputs, queries, block, visible, scoring)
            return carry[0] + dq, carry[1].at[index_P].add(dk), carry[2].at[index_P].add(dv)

        dq = jnp.zeros_like(queries.vectors, jnp.float32)
        dq, dk, dv = lax.fori_loop(0, walk.steps.max(), add, (dq, *d_keys))
        return (dk, dv), dq.astype(queries.vectors.dtype)

    zeros = jnp.zeros_like(keys.vectors, jnp.float32), jnp.zeros_like(keys.values, jnp.float32)
    batches = walks, all_queries, for_pull_back(attended, cotangents)
    (dk, dv), dq = lax.scan(run, zeros, batches)
    return None, *as_cotangents(all_queries, keys, dq, dk, dv)


_sweep.defvjp(_sweep_and_save, _sweep_back)
