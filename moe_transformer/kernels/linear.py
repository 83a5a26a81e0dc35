"""One matrix for each expert, with work that follows the tokens and not the experts."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from moe_transformer import sharding
from moe_transformer.kernels.layout import lay_out

MAX_ROWS = 512


def expert_linear(x_BxLxI: Array, ids_BxL: Array, w_ExIxO: Array) -> Array:
    """[B, L, O]: each token times its expert's matrix, or 0 for the id -1."""
    return sharding.per_shard(
        local_expert_linear, ("batch", "length"), x_BxLxI, ids_BxL, whole=(w_ExIxO,)
    )


@jax.checkpoint  # Each tile's copy of its matrix is not kept for the backward pass.
def local_expert_linear(x_BxLxI: Array, ids_BxL: Array, w_ExIxO: Array) -> Array:
    """The same on one device, where any axes may stand for [B, L]."""
    ids_Tx1, experts = ids_BxL.reshape(-1, 1), len(w_ExIxO)
    rows = min(MAX_ROWS, pl.next_power_of_2(pl.cdiv(len(ids_Tx1), 2 * experts)))
    layout, _ = lay_out(ids_Tx1, jnp.zeros(ids_Tx1.shape), experts, rows)
    x_TxI = x_BxLxI.reshape(len(ids_Tx1), -1)
    y_MxRxO = x_TxI.at[layout.tokens_MxR].get(mode="fill", fill_value=0) @ w_ExIxO[layout.experts_M]
    y = y_MxRxO.reshape(-1, y_MxRxO.shape[-1])
    return y.at[layout.rows_TxK.reshape(ids_BxL.shape)].get(mode="fill", fill_value=0)
