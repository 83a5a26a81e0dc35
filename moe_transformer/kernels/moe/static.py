"""A dropless grouped matmul of static shapes, in plain JAX, for any accelerator.

It multiplies as many tiles as the worst routing needs, a few at a time. So the length of its loop
is known, and a GPU never waits for the host.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from moe_transformer.kernels.activations import Activation
from moe_transformer.kernels.moe.direct import direct_ffn
from moe_transformer.kernels.moe.grouped import Groups, grouped_ffn
from moe_transformer.kernels.moe.layout import count_tiles
from moe_transformer.kernels.moe.reference import ExpertWeights

OVERHEAD_ROWS = 96  # Copying a tile's weights takes about as long as multiplying this many rows.
STEP_WEIGHTS = 2**25  # The most weights that a step copies, unless one matrix has more.


@partial(jax.jit, static_argnums=(4, 5))
def static_ffn(
    x_TxD: Array,
    ids_TxK: Array,
    gates_TxK: Array,
    w: ExpertWeights,
    act: Activation,
    interpret: bool,
) -> Array:
    if not w.are_plain and ids_TxK.size <= w.num_experts:  # It unpacks only the chosen experts.
        return direct_ffn(x_TxD, ids_TxK, gates_TxK, w, act, interpret)
    rows = tile_rows(ids_TxK.size, w.num_experts)
    return grouped_ffn(_matmul, rows, x_TxD, ids_TxK, gates_TxK, w, act)


def tile_rows(assignments: int, experts: int) -> int:
    """Larger tiles copy fewer weights, and hold more padding."""

    def cost(rows: int) -> int:
        return count_tiles(assignments, experts, rows) * (rows + OVERHEAD_ROWS)

    return min((2**n for n in range(14)), key=cost)


@jax.custom_vjp
def _matmul(a_PxI: Array, w_ExIxO: Array, groups: Groups) -> Array:
    return _by_expert("bri,bio->bro", a_PxI, w_ExIxO, groups.experts_M)


def _matmul_back(saved: tuple[Array, Array, Groups], d_PxO: Array) -> tuple[Array, Array, None]:
    a_PxI, w_ExIxO, (experts_M, _) = saved

    def add(dw_ExIxO: Array, _: Any, experts_B: Array, a_BxRxI: Array, d_BxRxO: Array) -> Array:
        each = jnp.einsum("bri,bro->bio", a_BxRxI, d_BxRxO, preferred_element_type=jnp.float32)
        return dw_ExIxO.at[experts_B].add(each, indices_are_sorted=True, mode="promise_in_bounds")

    dw_ExIxO = _fold(add, jnp.zeros(w_ExIxO.shape, jnp.float32), w_ExIxO, experts_M, a_PxI, d_PxO)
    da_PxI = _by_expert("bro,bio->bri", d_PxO, w_ExIxO, experts_M)
    return da_PxI, dw_ExIxO.astype(w_ExIxO.dtype), None


_matmul.defvjp(lambda *inputs: (_matmul(*inputs), inputs), _matmul_back)


def _by_expert(spec: str, a_PxI: Array, w_ExIxO: Array, experts_M: Array) -> Array:
    def put(y_MxRxO: Array, first: Any, experts_B: Array, a_BxRxI: Array) -> Array:
        w_BxIxO = w_ExIxO.at[experts_B].get(mode="promise_in_bounds").astype(a_BxRxI.dtype)
        return lax.dynamic_update_slice_in_dim(
            y_MxRxO, jnp.einsum(spec, a_BxRxI, w_BxIxO), first, 0
        )

    columns, tiles = w_ExIxO.shape["bio".index(spec[-1])], len(experts_M)
    y_MxRxO = lax.empty((tiles, len(a_PxI) // tiles, columns), a_PxI.dtype)
    return lax.collapse(_fold(put, y_MxRxO, w_ExIxO, experts_M, a_PxI), 0, 2)


def _fold(
    step: Callable[..., Array], carry: Array, w_ExIxO: Array, experts_M: Array, *arrays_P: Array
) -> Array:
    """`step(carry, first tile, experts_B, *arrays_BxR)` for each batch of B tiles, in order."""
    tiles = len(experts_M)
    size = min(max(STEP_WEIGHTS * len(w_ExIxO) // max(w_ExIxO.size, 1), 1), tiles)
    arrays_M = experts_M, *(a.reshape(tiles, len(a) // tiles, a.shape[1]) for a in arrays_P)

    def run(count: int, first: Any, carry: Array) -> Array:
        return step(carry, first, *(lax.dynamic_slice_in_dim(a, first, count) for a in arrays_M))

    carry = lax.fori_loop(0, tiles // size, lambda i, carry: run(size, i * size, carry), carry)
    return run(left, tiles - left, carry) if (left := tiles % size) else carry
