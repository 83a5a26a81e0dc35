"""Lays the assignments out in tiles of equal size, each of one expert."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

BLOCK = 256


class Layout(NamedTuple):
    """There is room for the M tiles that the worst routing needs. The first `live` are in use."""

    live: Array
    """At least 1, so that a kernel always runs. With no assignments that tile is all padding."""
    experts_M: Array
    tokens_MxR: Array
    """Row r of a tile's padding names the spare token T + r, so no tile names a token twice."""
    rows_TxK: Array
    """Where each assignment went, as m * R + r. Past the end if it has no expert or is a repeat."""


def lay_out(ids_TxK: Array, gates_TxK: Array, num_experts: int, rows: int) -> tuple[Layout, Array]:
    """The layout, and in it the float32 gates [M, R], which are 0 in the padding.

    It counts where others sort: a TPU's compiler takes minutes over a sort of this length.
    """
    ids_TxK, gates_TxK = _merge_repeats(ids_TxK, gates_TxK)
    tokens, n = len(ids_TxK), ids_TxK.size
    tiles = count_tiles(n, num_experts, rows)
    chosen_TxKxE = ids_TxK[:, :, None] == jnp.arange(num_experts)
    ranks_TxE, counts_E = count_down_columns(chosen_TxKxE.any(1))
    tiles_E = -(-counts_E // rows)
    bounds_E = jnp.cumsum(tiles_E)
    experts_M = jnp.searchsorted(bounds_E[:-1], jnp.arange(tiles), "right", method="compare_all")

    rows_TxE = (bounds_E - tiles_E) * rows + ranks_TxE
    rows_TxK = jnp.where(chosen_TxKxE, rows_TxE[:, None], 0).sum(-1)
    beyond_TxK = tiles * rows + jnp.arange(n).reshape(ids_TxK.shape)
    rows_TxK = jnp.where(chosen_TxKxE.any(-1), rows_TxK, beyond_TxK)

    def place(values_TxK: Array, padding_R: Array) -> Array:
        """The transpose of this scatter skips the padding, where a kernel may write nothing."""
        slots = jnp.tile(padding_R, tiles).at[rows_TxK]
        return slots.set(values_TxK, mode="drop", unique_indices=True).reshape(tiles, rows)

    tokens_MxR = place(jnp.arange(tokens)[:, None], tokens + jnp.arange(rows))
    layout = Layout(jnp.maximum(bounds_E[-1], 1), experts_M, tokens_MxR, rows_TxK)
    return layout, place(gates_TxK, jnp.zeros(rows, jnp.float32))


def count_tiles(assignments: int, num_experts: int, rows: int) -> int:
    """The most that any routing needs."""
    return (assignments + min(assignments, num_experts) * (rows - 1)) // rows


def to_tiles(layout: Layout, x_TxD: Array) -> Array:
    """[M * R, D]. The padding is zero, so it adds nothing to the weights' gradients."""
    return x_TxD.at[layout.tokens_MxR.ravel()].get(mode="fill", fill_value=0)


def to_tokens(layout: Layout, y_PxD: Array) -> Array:
    """A gather, not a scatter-add: it needs no atomics, and reads no row that nothing wrote."""
    y_TxKxD = y_PxD.at[layout.rows_TxK].get(mode="fill", fill_value=0)
    return y_TxKxD.sum(1, jnp.float32).astype(y_PxD.dtype)


def count_down_columns(marks_TxE: Array) -> tuple[Array, Array]:
    """The marks above each one, and each column's total. A TPU's cumsum is slower than this."""
    tokens, columns = marks_TxE.shape
    marks_BxRxE = pad_to(marks_TxE, tokens + -tokens % BLOCK, None).reshape(-1, BLOCK, columns)
    above_RxR = jnp.tri(BLOCK, k=-1, dtype=jnp.float32)  # Sums of 0 and 1, at any precision exact.
    within_BxRxE = (above_RxR @ marks_BxRxE.astype(jnp.float32)).astype(jnp.int32)
    totals_BxE = marks_BxRxE.sum(1)
    ranks_BxRxE = within_BxRxE + (jnp.cumsum(totals_BxE, 0) - totals_BxE)[:, None]
    return ranks_BxRxE.reshape(-1, columns)[:tokens], totals_BxE.sum(0)


def _merge_repeats(ids_TxK: Array, gates_TxK: Array) -> tuple[Array, Array]:
    """A token that names an expert twice goes to it once, with the sum of the gates."""
    same_TxKxK = ids_TxK[:, :, None] == ids_TxK[:, None]
    gates_TxK = jnp.where(same_TxKxK, gates_TxK[:, None].astype(jnp.float32), 0).sum(-1)
    return jnp.where(jnp.tril(same_TxKxK, -1).any(-1), -1, ids_TxK), gates_TxK


def pad_to(array: Array, *shape: int | None) -> Array:
    """Appends zeros. An axis given as None stays as it is."""
    more = [(0, (new or old) - old) for old, new in zip(array.shape, shape, strict=True)]
    return jnp.pad(array, more) if any(after for _, after in more) else array
