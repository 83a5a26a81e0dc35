"""The kernel's tiles. XLA moves rows into and out of them, as Hopper's TMA cannot gather."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moe_transformer.kernels.moe.layout import Layout, lay_out

TILE = 128


class Plan(NamedTuple):
    """M tiles of TILE rows, each of one expert. An index past the end means that there is none."""

    experts_M: Array  # E for a tile that is not in use.
    bounds_E1: Array  # Expert e has the tiles from bounds[e] up to bounds[e + 1].
    layout: Layout


def plan_tiles(ids_TxK: Array, gates_TxK: Array, num_experts: int) -> tuple[Plan, Array]:
    """The plan, and each row's gate, which is 0 in the padding."""
    layout, gates_MxR = lay_out(ids_TxK, gates_TxK, num_experts, TILE)
    experts_M = jnp.where(jnp.arange(len(gates_MxR)) < layout.live, layout.experts_M, num_experts)
    bounds_E1 = jnp.searchsorted(experts_M, jnp.arange(num_experts + 1), method="compare_all")
    return Plan(experts_M, bounds_E1, layout), gates_MxR.ravel()


def whole_tiles(size: int) -> int:
    return max(TILE, size + -size % TILE)
