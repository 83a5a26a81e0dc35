"""Lays the assignments out in tiles of equal size, each of one expert, for the Pallas kernels."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moe_transformer.kernels.tiles import group_by_expert


class Layout(NamedTuple):
    """There is room for the M tiles that the worst routing needs. The first `live` are in use."""

    live: Array
    """At least 1, so that a kernel always runs. With no assignments that tile is all padding."""
    experts_M: Array
    tokens_MxR: Array
    """Row r of a tile's padding names the spare token T + r, so no tile names a token twice."""


def lay_out(ids_TxK: Array, gates_TxK: Array, num_experts: int, rows: int) -> tuple[Layout, Array]:
    """The layout, and in it the float32 gates [M, R], which are 0 in the padding."""
    tokens, k = ids_TxK.shape
    n = tokens * k
    order_N, counts_E = group_by_expert(ids_TxK, num_experts)
    tiles_E = -(-counts_E // rows)
    bounds_E, ends_E = jnp.cumsum(tiles_E), jnp.cumsum(counts_E)
    tiles_M = jnp.arange((n + min(n, num_experts) * (rows - 1)) // rows)
    experts_M = jnp.searchsorted(bounds_E[:-1], tiles_M, side="right", method="compare_all")
    origins_E = ends_E - counts_E - (bounds_E - tiles_E) * rows
    sorted_MxR = (origins_E[experts_M] + tiles_M * rows)[:, None] + jnp.arange(rows)
    real_MxR = sorted_MxR < ends_E[experts_M][:, None]
    beyond_MxR = n + jnp.arange(real_MxR.size).reshape(real_MxR.shape)
    assignments_MxR = jnp.where(real_MxR, order_N.at[sorted_MxR].get(mode="clip"), beyond_MxR)
    tokens_MxR = jnp.where(real_MxR, assignments_MxR // k, tokens + jnp.arange(rows))
    # The transpose of this gather drops the padding, and so whatever a kernel left unwritten.
    gather = gates_TxK.ravel().at[assignments_MxR]
    gates_MxR = gather.get(mode="fill", fill_value=0, unique_indices=True)
    layout = Layout(jnp.maximum(bounds_E[-1], 1), experts_M.astype(jnp.int32), tokens_MxR)
    return layout, gates_MxR.astype(jnp.float32)


def merge_repeats(ids_TxK: Array, gates_TxK: Array) -> tuple[Array, Array]:
    """A token that names an expert twice goes to it once, with the sum of the gates."""
    same_TxKxK = ids_TxK[:, :, None] == ids_TxK[:, None]
    gates_TxK = jnp.where(same_TxKxK, gates_TxK[:, None].astype(jnp.float32), 0).sum(-1)
    return jnp.where(jnp.tril(same_TxKxK, -1).any(-1), -1, ids_TxK), gates_TxK


def pad_to(array: Array, *shape: int | None) -> Array:
    """Appends zeros. An axis given as None stays as it is."""
    more = [(0, (new or old) - old) for old, new in zip(array.shape, shape, strict=True)]
    return jnp.pad(array, more) if any(after for _, after in more) else array
