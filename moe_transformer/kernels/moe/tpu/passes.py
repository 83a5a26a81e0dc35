"""The arithmetic of one tile, forward and backward."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu

from moe_transformer.kernels.activations import activate
from moe_transformer.kernels.moe.layout import Layout
from moe_transformer.kernels.moe.tpu.plan import Plan
from moe_transformer.kernels.moe.tpu.rows import Ref
from moe_transformer.kernels.moe.tpu.sweep import Blocked, Blocks, Tile, sweep


def forward(
    plan: Plan, layout: Layout, x_TxD: Array, gates_MxR: Array, weights: list[Array], save: bool
) -> tuple[Array, list[Array]]:
    """The output and, if `save`, the pre-activations in the order of the tiles."""

    def experts_forward(tile: Tile, inputs: Any, saved: list[Ref], scratch: Any) -> None:
        gates_1xR, (w_in_DxF, *w_gate, w_out_FxD) = inputs
        x_RxD = tile.rows[0][...]
        products = [_matmul(x_RxD, w_in_DxF[...])]
        tile.load_sums()
        products += [_matmul(x_RxD, w_DxF[...]) for w_DxF in w_gate]
        for ref, product_RxF in zip(saved, products, strict=False):
            ref[...] = product_RxF.astype(ref.dtype)
        h_RxF = activate(plan.act, products) * _transpose(gates_1xR[...])
        sums_RxD = tile.await_sums()
        tile.prefetch(0)
        sums_RxD[...] += _matmul(h_RxF.astype(x_RxD.dtype), w_out_FxD[...])

    blocks, count = Blocks(plan, plan.forward), save * (len(weights) - 1)
    product = jax.ShapeDtypeStruct((gates_MxR.size, plan.hidden), x_TxD.dtype)
    return sweep(
        experts_forward,
        plan,
        plan.forward,
        layout,
        gathered=[x_TxD],
        inputs=Blocked(
            (gates_MxR[:, None], weights), (blocks.per_row, blocks.weights(len(weights)))
        ),
        outputs=Blocked([product] * count, [blocks.hidden] * count),
    )


def backward(
    plan: Plan,
    layout: Layout,
    x_TxD: Array,
    gates_MxR: Array,
    weights: list[Array],
    products: list[Array],
    dy_TxD: Array,
) -> tuple[Array, Array, list[Array]]:
    """The gradients of x, the gates and the weights."""

    def experts_backward(tile: Tile, inputs: Any, outputs: list[Ref], totals: list[Ref]) -> None:
        gates_1xR, (*w_first, w_out_FxD), saved = inputs
        *dweights, dgates_1xR = outputs
        x_RxD, dy_RxD = tile.rows

        def add_outer(i: int, a_RxI: Array, d_RxO: Array) -> None:
            """Written at every tile: a branch would end the overlap of matmuls and DMAs."""
            so_far = jnp.where(tile.opens_expert, 0, totals[i][...])
            totals[i][...] = total = so_far + _matmul(a_RxI, d_RxO, contract=(0, 0))
            dweights[i][...] = total.astype(dweights[i].dtype)

        gates_Rx1 = _transpose(gates_1xR[...])
        dh_RxF = _matmul(dy_RxD[...], w_out_FxD[...], contract=(1, 1))
        h_RxF, vjp = jax.vjp(
            partial(activate, plan.act), [ref[...].astype(jnp.float32) for ref in saved]
        )
        # dy . y equals dh . h, so the experts' outputs are neither saved nor recomputed.
        dgates_1xR[...] = _transpose((dh_RxF * h_RxF).sum(1, keepdims=True))
        dproducts = [d_RxF.astype(x_RxD.dtype) for d_RxF in vjp(dh_RxF * gates_Rx1)[0]]
        add_outer(-1, (h_RxF * gates_Rx1).astype(x_RxD.dtype), dy_RxD[...])
        tile.load_sums()
        tile.prefetch(0)
        for i, d_RxF in enumerate(dproducts):
            add_outer(i, x_RxD[...], d_RxF)
        sums_RxD = tile.await_sums()
        tile.prefetch(1)
        first, *rest = (
            _matmul(d_RxF, w_DxF[...], contract=(1, 1))
            for d_RxF, w_DxF in zip(dproducts, w_first, strict=True)
        )
        sums_RxD[...] += sum(rest, first)

    blocks = Blocks(plan, plan.backward)
    w_blocks = blocks.weights(len(weights))
    slices = plan.hidden // plan.backward.size
    dgates = jax.ShapeDtypeStruct((slices, len(gates_MxR), 1, plan.rows), jnp.float32)
    dx_TxD, (*dweights, dgates_SxMx1xR) = sweep(
        experts_backward,
        plan,
        plan.backward,
        layout,
        gathered=[x_TxD, dy_TxD],
        inputs=Blocked(
            (gates_MxR[:, None], weights, products),
            (blocks.per_row, w_blocks, [blocks.hidden] * len(products)),
        ),
        outputs=Blocked(
            [*(jax.ShapeDtypeStruct(w.shape, w.dtype) for w in weights), dgates],
            [*w_blocks, blocks.per_slice_and_row],
        ),
        zeroed=len(weights),  # An expert without tokens has no tile.
        scratch=[pltpu.VMEM(block.block_shape[1:], jnp.float32) for block in w_blocks],  # type: ignore
    )
    return dx_TxD, dgates_SxMx1xR.sum((0, 2)), dweights


def _matmul(a: Array, b: Array, contract: tuple[int, int] = (1, 0)) -> Array:
    dimensions = ((contract[:1], contract[1:]), ((), ()))
    return lax.dot_general(a, b.astype(a.dtype), dimensions, preferred_element_type=jnp.float32)


def _transpose(vector: Array) -> Array:
    """[1, R] to [R, 1] or back. In HBM a column would take 128 lanes for each value."""
    square = (max(vector.shape),) * 2
    rows, columns = (lax.broadcasted_iota(jnp.int32, square, axis) for axis in (0, 1))
    return jnp.where(rows == columns, vector, 0).sum(int(vector.shape[0] == 1), keepdims=True)
