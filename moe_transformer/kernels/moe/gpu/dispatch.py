"""Moves rows between token order and tile order. XLA does it: Hopper's TMA cannot gather."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moe_transformer.kernels.moe.layout import lay_out

TILE = 128


class Plan(NamedTuple):
    """M tiles of TILE rows, each of one expert. An index past the end means that there is none."""

    experts_M: Array  # E for a tile that is not in use.
    bounds_E1: Array  # Expert e has the tiles from bounds[e] up to bounds[e + 1].
    tokens_P: Array
    rows_TxK: Array


def plan_tiles(ids_TxK: Array, gates_TxK: Array, num_experts: int) -> tuple[Plan, Array]:
    """The plan, and each row's gate, which is 0 in the padding."""
    layout, gates_MxR = lay_out(ids_TxK, gates_TxK, num_experts, TILE)
    experts_M = jnp.where(jnp.arange(len(gates_MxR)) < layout.live, layout.experts_M, num_experts)
    bounds_E1 = jnp.searchsorted(experts_M, jnp.arange(num_experts + 1), method="compare_all")
    return Plan(experts_M, bounds_E1, layout.tokens_MxR.ravel(), layout.rows_TxK), gates_MxR.ravel()


def to_tiles(plan: Plan, x_TxD: Array) -> Array:
    """The padding is zero, so it adds nothing to the weights' gradients."""
    return x_TxD.at[plan.tokens_P].get(mode="fill", fill_value=0)


def to_tokens(plan: Plan, y_PxD: Array) -> Array:
    """A gather, not a scatter-add: it needs no atomics, and reads no row that nothing wrote."""
    y_TxKxD = y_PxD.at[plan.rows_TxK].get(mode="fill", fill_value=0)
    return y_TxKxD.sum(1, jnp.float32).astype(y_PxD.dtype)
