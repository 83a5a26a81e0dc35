"""Dense projections, and grouped ones, whose work follows the tokens and not the experts."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core import sharding
from moe_transformer.kernels.moe.layout import lay_out
from moe_transformer.kernels.native import ffi
from moe_transformer.kernels.native.linear import native_grouped_linear, native_linear

MAX_ROWS = 512


def linear(
    x: Array, w: Array, *, transposed: bool = False, dtype: Any = None, precision: Any = None
) -> Array:
    """`x @ w`, or `x @ w.T`, with operands in the dtype of `x` and by default the result too."""
    dtype = dtype or x.dtype

    def plain(x: Array, w: Array) -> Array:
        w = (w.mT if transposed else w).astype(x.dtype)
        return jnp.matmul(x, w, precision=precision, preferred_element_type=dtype)

    fits = w.ndim == 2 and x.shape[-1:] == (w.shape[transposed],)
    if fits and ffi.takes_whole(x, w):
        return native_linear(plain, x, w, transposed, dtype)
    return plain(x, w)


def grouped_linear(x_BxLxI: Array, ids_BxL: Array, w_ExIxO: Array) -> Array:
    """[B, L, O]: each token times its expert's matrix, or 0 for the id -1.

    Inside a `shard_map` or on one device, any axes may stand for [B, L].
    """
    if ffi.takes_whole(x_BxLxI, w_ExIxO):
        return native_grouped_linear(_in_tiles, x_BxLxI, ids_BxL, w_ExIxO)
    axes = "batch", "length"
    return sharding.per_shard(_in_tiles, axes, x_BxLxI, ids_BxL, replicated=(w_ExIxO,))


@jax.checkpoint  # Each tile's copy of its matrix is not kept for the backward pass.
def _in_tiles(x_BxLxI: Array, ids_BxL: Array, w_ExIxO: Array) -> Array:
    ids_Tx1, experts = ids_BxL.reshape(-1, 1), len(w_ExIxO)
    rows = min(MAX_ROWS, 1 << ((len(ids_Tx1) - 1) // (2 * experts)).bit_length())
    layout, _ = lay_out(ids_Tx1, jnp.zeros(ids_Tx1.shape), experts, rows)
    x_TxI = x_BxLxI.reshape(len(ids_Tx1), -1)
    w_MxIxO = w_ExIxO[layout.experts_M].astype(x_TxI.dtype)
    y_MxRxO = x_TxI.at[layout.tokens_MxR].get(mode="fill", fill_value=0) @ w_MxIxO
    y = y_MxRxO.reshape(-1, y_MxRxO.shape[-1])
    return y.at[layout.rows_TxK.reshape(ids_BxL.shape)].get(mode="fill", fill_value=0)
