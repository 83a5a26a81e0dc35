"""Experts as a grouped matmul for each matrix, for adapters and for packed matrices."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core.weights import is_weight
from moe_transformer.kernels.activations import Activation, activate
from moe_transformer.kernels.linear import project_grouped
from moe_transformer.kernels.moe.reference import ExpertWeights


def needs_unfused(w: ExpertWeights) -> bool:
    """Whether a back end that takes only arrays of floats cannot run these `Weight`s."""
    return any(m.adapter or m.is_packed for m in jax.tree.leaves(w, is_leaf=is_weight))


def unfused_ffn(
    x_TxD: Array, ids_TxK: Array, gates_TxK: Array, w: ExpertWeights, act: Activation
) -> Array:
    ids_TxK = jnp.where((ids_TxK >= 0) & (ids_TxK < w.num_experts), ids_TxK, -1)
    ids_N, x_NxD = ids_TxK.ravel(), x_TxD.repeat(ids_TxK.shape[1], 0)
    times = functools.partial(project_grouped, ids=ids_N)
    products = [times(x_NxD, w_ExDxF) for w_ExDxF in w.first]
    for i, b_ExF in enumerate(w.biases_ExF):
        products[i] += b_ExF.base()[ids_N]
    h_NxF = activate(act, products).astype(x_TxD.dtype)
    for w_ExFxF in w.hidden_ExFxF:
        h_NxF = act(times(h_NxF, w_ExFxF))
    # As in the native kernel, the gates come before the last matmul.
    h_NxF *= jnp.where(ids_N >= 0, gates_TxK.ravel(), 0)[:, None]
    y_NxD = times(h_NxF.astype(x_TxD.dtype), w.out_ExFxD)
    return y_NxD.reshape(*ids_TxK.shape, -1).sum(1).astype(x_TxD.dtype)
