"""The oracle: every expert runs on every token, and the router's choices pick from the results."""

import jax.numpy as jnp
from jax import Array

from moe_transformer.kernels.activations import Activation, activate
from moe_transformer.kernels.moe.operands import ExpertWeights


def reference_ffn(
    x_TxD: Array,
    ids_TxK: Array,
    gates_TxK: Array,
    w: ExpertWeights,
    act: Activation,
    interpret: bool,
) -> Array:
    def matmul(a_ExTxI: Array, w_ExIxO: Array) -> Array:
        a_ExTxI, w_ExIxO = a_ExTxI.astype(x_TxD.dtype), w_ExIxO.astype(x_TxD.dtype)
        return jnp.matmul(a_ExTxI.astype(jnp.float32), w_ExIxO.astype(jnp.float32))

    # Selected, not multiplied by zero: a NaN that no expert was given must not spread.
    chosen_ExTxK = ids_TxK == jnp.arange(w.num_experts)[:, None, None]
    used_ExTx1 = chosen_ExTxK.any(-1, keepdims=True)
    gates_ExTx1 = jnp.where(chosen_ExTxK, gates_TxK.astype(jnp.float32), 0).sum(-1, keepdims=True)
    x_ExTxD = jnp.where(used_ExTx1, x_TxD.astype(jnp.float32), 0)

    products = [matmul(x_ExTxD, w_ExDxF) for w_ExDxF in w.first]
    for i, b_ExF in enumerate(w.biases_ExF):
        products[i] += b_ExF[:, None]
    h_ExTxF = activate(act, products)
    for w_ExFxF in w.hidden_ExFxF:
        h_ExTxF = act(matmul(h_ExTxF, w_ExFxF))
    y_ExTxD = gates_ExTx1 * matmul(h_ExTxF, w.out_ExFxD)
    return jnp.where(used_ExTx1, y_ExTxD, 0).sum(0).astype(x_TxD.dtype)
