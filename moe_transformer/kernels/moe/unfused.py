"""Experts as a grouped matmul for each matrix, which is how one with an adapter is multiplied."""

import functools

from jax import Array

from moe_transformer.kernels.activations import Activation, activate
from moe_transformer.kernels.linear import project_grouped
from moe_transformer.kernels.moe.reference import ExpertWeights


def unfused_ffn(
    x_TxD: Array, ids_TxK: Array, gates_TxK: Array, w: ExpertWeights, act: Activation
) -> Array:
    ids_N, x_NxD = ids_TxK.ravel(), x_TxD.repeat(ids_TxK.shape[1], 0)
    times = functools.partial(project_grouped, ids=ids_N)
    products = [times(x_NxD, w_ExDxF) for w_ExDxF in w.first]
    for i, b_ExF in enumerate(w.biases_ExF):
        products[i] += b_ExF.base()[ids_N]
    h_NxF = activate(act, products).astype(x_TxD.dtype)
    for w_ExFxF in w.hidden_ExFxF:
        h_NxF = act(times(h_NxF, w_ExFxF))
    return gated_sum(times(h_NxF, w.out_ExFxD), ids_TxK, gates_TxK).astype(x_TxD.dtype)


def gated_sum(y_NxD: Array, ids_TxK: Array, gates_TxK: Array) -> Array:
    """[T, D]: adds up each token's K rows, each times its gate. The id -1 adds nothing."""
    y_TxKxD = y_NxD.reshape(*ids_TxK.shape, -1) * gates_TxK[..., None]
    return y_TxKxD.sum(1, where=ids_TxK[..., None] >= 0)
