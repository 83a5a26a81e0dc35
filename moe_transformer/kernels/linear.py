"""One matrix for each expert, with work that follows the tokens and not the experts."""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from moe_transformer.kernels.layout import lay_out

MAX_ROWS = 256


def expert_linear(x_TxI: Array, ids_T: Array, w_ExIxO: Array) -> Array:
    """[T, O]: each row times its expert's matrix, or 0 for the id -1."""
    rows = min(MAX_ROWS, pl.next_power_of_2(pl.cdiv(len(ids_T), 2 * len(w_ExIxO))))
    layout, _ = lay_out(ids_T[:, None], jnp.zeros((len(ids_T), 1)), len(w_ExIxO), rows)
    x_MxRxI = x_TxI.at[layout.tokens_MxR].get(mode="fill", fill_value=0)
    y_MxRxO = x_MxRxI @ w_ExIxO[layout.experts_M]
    y = y_MxRxO.reshape(-1, y_MxRxO.shape[-1])
    return y.at[layout.rows_TxK[:, 0]].get(mode="fill", fill_value=0)
