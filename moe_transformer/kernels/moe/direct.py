"""The experts of a few tokens, with nothing sorted or tiled, and no weight copied."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core.packed import round_inputs
from moe_transformer.core.parameters import as_weight
from moe_transformer.core.weights import Slice, Weight, is_weight, sliced
from moe_transformer.kernels import few_rows
from moe_transformer.kernels.activations import Activation, activate
from moe_transformer.kernels.moe.reference import ExpertWeights

_PACKED_GAIN = 4  # Packed matrices are unpacked as they are read only for one row at a time.


@partial(jax.jit, static_argnums=(4, 5))
def direct_ffn(
    x_TxD: Array,
    ids_TxK: Array,
    gates_TxK: Array,
    w: ExpertWeights,
    act: Activation,
    interpret: bool,
) -> Array:
    """Takes arrays or `Weight`s. It reads the chosen experts, or all of them if that is less."""
    w = jax.tree.map(as_weight, w, is_leaf=is_weight)
    gates_TxK, experts_E = gates_TxK.astype(jnp.float32), jnp.arange(w.num_experts)
    if ids_TxK.size <= w.num_experts * (_PACKED_GAIN if w.in_ExDxF.is_packed else 1):
        used_GxT = ((ids_TxK >= 0) & (ids_TxK < w.num_experts)).reshape(-1, 1)
        gates_GxT, x_GxTxD = gates_TxK.reshape(-1, 1), x_TxD.repeat(ids_TxK.shape[1], 0)[:, None]
        experts_G = jnp.where(used_GxT[:, 0], ids_TxK.ravel(), 0)
    else:
        chosen_GxTxK = ids_TxK == experts_E[:, None, None]
        used_GxT, gates_GxT = chosen_GxTxK.any(-1), jnp.where(chosen_GxTxK, gates_TxK, 0).sum(-1)
        x_GxTxD, experts_G = x_TxD, None

    # Selected, not multiplied by zero: a NaN that no expert was given must not spread.
    x_GxTxD = jnp.where(used_GxT[..., None], x_GxTxD, 0)
    times = partial(_times, x_TxD.dtype, experts_G)
    products = [times(x_GxTxD, w_ExDxF) for w_ExDxF in w.first]
    for i, b_ExF in enumerate(w.biases_ExF):
        products[i] += _of(experts_G, b_ExF.stored)[:, None]
    h_GxTxF = activate(act, products)
    for w_ExFxF in w.hidden_ExFxF:
        h_GxTxF = act(times(h_GxTxF, w_ExFxF))
    y_GxTxD = times(h_GxTxF * jnp.where(used_GxT, gates_GxT, 0)[..., None], w.out_ExFxD)
    y_GxTxD = jnp.where(used_GxT[..., None], y_GxTxD, 0)
    y_TxD = y_GxTxD.sum(0) if experts_G is None else y_GxTxD.reshape(*ids_TxK.shape, -1).sum(1)
    return y_TxD.astype(x_TxD.dtype)


def _times(dtype: jnp.dtype, experts_G: Array | None, a_GxTxI: Array, w: Weight) -> Array:
    """[G, T, O] in float32, with operands of `dtype`."""
    a_GxTxI = a_GxTxI.astype(dtype)
    w_GxIxO = w.unpack(_of(experts_G, w.stored))
    multiply = few_rows.matmul if experts_G is None else few_rows.row_by_row
    if w.is_packed:
        y_GxTxO = multiply(round_inputs(a_GxTxI), w_GxIxO.astype(dtype))
    else:
        y_GxTxO = multiply(a_GxTxI, w_GxIxO)
    if w.adapter:
        first, second = map(Weight, w.adapter)
        y_GxTxO += _times(dtype, experts_G, _times(dtype, experts_G, a_GxTxI, first), second)
    return y_GxTxO


def _of(experts_G: Array | None, stored: Array | Slice) -> Array:
    """Returns these experts' arrays, or all of them."""
    if experts_G is not None and isinstance(stored, Slice) and stored.part is None:
        return stored.stacked.at[stored.layer, experts_G].get(mode="promise_in_bounds")
    return sliced(stored) if experts_G is None else sliced(stored)[experts_G]
