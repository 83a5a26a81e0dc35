"""The forward and backward passes, each a few grouped matmuls with their epilogues.

Hidden arrays are [F, P]. That makes the weights wgmma's left operand, so w_in and w_gate can each
fill half of a block's accumulator while every instruction keeps its full width.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from moe_transformer.kernels.activations import Activation, activate
from moe_transformer.kernels.moe.gpu.dispatch import TILE, Plan, plan_tiles, whole_tiles
from moe_transformer.kernels.moe.gpu.linear import by_expert
from moe_transformer.kernels.moe.gpu.matmul import grouped_matmul
from moe_transformer.kernels.moe.grouped import grouped_ffn
from moe_transformer.kernels.moe.layout import pad_to, to_tiles, to_tokens
from moe_transformer.kernels.moe.reference import ExpertWeights, biases_as_channel


class Inputs(NamedTuple):
    """Everything that gets a gradient."""

    x_TxD: Array
    gates_P: Array
    first_ExDxF: list[Array]
    w_out_ExFxD: Array


Residuals = tuple[Plan, Inputs, list[Array]]


@partial(jax.jit, static_argnums=(4, 5))
def gpu_ffn(
    x_TxD: Array,
    ids_TxK: Array,
    gates_TxK: Array,
    w: ExpertWeights,
    act: Activation,
    interpret: bool,
) -> Array:
    """Takes arrays or `Weight`s. With adapters or packing, each matmul is a call of its own."""
    if not w.are_plain:
        return grouped_ffn(partial(by_expert, interpret), TILE, x_TxD, ids_TxK, gates_TxK, w, act)
    channels = x_TxD.shape[1]
    x_TxD, w = biases_as_channel(x_TxD, w.arrays())
    width, hidden = map(whole_tiles, w.in_ExDxF.shape[1:])
    plan, gates_P = plan_tiles(ids_TxK, gates_TxK, w.num_experts)
    inputs = Inputs(
        pad_to(x_TxD, None, width),
        gates_P,
        [pad_to(w_ExDxF, None, width, hidden) for w_ExDxF in w.first],
        pad_to(w.out_ExFxD, None, hidden, width),
    )
    return _ffn(act, interpret, plan, inputs)[:, :channels]


def _forward(
    act: Activation, interpret: bool, plan: Plan, inputs: Inputs, save: bool = True
) -> tuple[Array, Residuals]:
    x_TxD, gates_P, first_ExDxF, w_out_ExFxD = inputs
    matmul = partial(grouped_matmul, plan, x_TxD.dtype, interpret)

    def hidden(products_FxP: Sequence[Array], gates_P: Array) -> list[Array]:
        h_FxP = activate(act, products_FxP)
        return [h_FxP * _spread(gates_P, h_FxP), *(products_FxP if save else ())]

    x_PxD = to_tiles(plan.layout, x_TxD)
    h = ShapeDtypeStruct((w_out_ExFxD.shape[1], len(gates_P)), x_TxD.dtype)
    outputs = [h] * (1 + save * len(first_ExDxF))
    h_FxP, *saved_FxP = matmul("edf,pd->fp", [(*first_ExDxF, x_PxD)], outputs, hidden, [gates_P])
    (y_PxD,) = matmul("fp,efd->pd", [(h_FxP, w_out_ExFxD)], [x_PxD])
    return to_tokens(plan.layout, y_PxD), (plan, inputs, saved_FxP)


def _backward(
    act: Activation, interpret: bool, residuals: Residuals, dy_TxD: Array
) -> tuple[None, Inputs]:
    plan, (x_TxD, gates_P, first_ExDxF, w_out_ExFxD), saved_FxP = residuals
    matmul = partial(grouped_matmul, plan, x_TxD.dtype, interpret)

    def pull_back(products_FxP: Sequence[Array], gates_P: Array, *saved_FxP: Array) -> list[Array]:
        (dh_FxP,) = products_FxP
        h_FxP, vjp = jax.vjp(partial(activate, act), saved_FxP)
        gates_FxP = _spread(gates_P, h_FxP)
        # dy . y equals dh . h, so the experts' outputs are neither saved nor recomputed.
        return [(dh_FxP * h_FxP).sum(0), h_FxP * gates_FxP, *vjp(dh_FxP * gates_FxP)[0]]

    # Without the barrier XLA may keep the forward pass's gathered copy of x until now.
    x_PxD, dy_PxD = (to_tiles(plan.layout, a) for a in lax.optimization_barrier((x_TxD, dy_TxD)))
    sums = ShapeDtypeStruct((w_out_ExFxD.shape[1] // TILE, len(gates_P)), jnp.float32)
    outputs: list[Array | ShapeDtypeStruct] = [sums, saved_FxP[0], *saved_FxP]
    dgates_BxP, h_FxP, *dproducts_FxP = matmul(
        "efd,pd->fp", [(w_out_ExFxD, dy_PxD)], outputs, pull_back, [gates_P, *saved_FxP]
    )
    (dw_out_ExFxD,) = matmul("fp,pd->efd", [(h_FxP, dy_PxD)], [w_out_ExFxD])
    pairs = list(zip(dproducts_FxP, first_ExDxF, strict=True))
    dfirst_ExDxF = [matmul("pd,fp->edf", [(x_PxD, d)], [w])[0] for d, w in pairs]
    (dx_PxD,) = matmul("fp,edf->pd", pairs, [x_PxD])
    return None, Inputs(
        to_tokens(plan.layout, dx_PxD), dgates_BxP.sum(0), dfirst_ExDxF, dw_out_ExFxD
    )


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _ffn(act: Activation, interpret: bool, plan: Plan, inputs: Inputs) -> Array:
    return _forward(act, interpret, plan, inputs, save=False)[0]


_ffn.defvjp(_forward, _backward)


def _spread(gates_P: Array, like_FxP: Array) -> Array:
    """Mosaic GPU has no layout for the [1, P] array that implicit broadcasting goes through."""
    return lax.broadcast_in_dim(gates_P, like_FxP.shape, [1])
