"""The kernel as one differentiable grouped matmul, which reads each expert's matrix in place."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from moe_transformer.kernels.moe.gpu.dispatch import TILE, Plan, whole_tiles
from moe_transformer.kernels.moe.gpu.matmul import grouped_matmul
from moe_transformer.kernels.moe.grouped import Groups
from moe_transformer.kernels.moe.layout import pad_to


def by_expert(interpret: bool, a_PxI: Array, w_ExIxO: Array, groups: Groups) -> Array:
    """A `GroupedMatmul` for tiles of TILE rows."""
    bounds_E1 = jnp.cumulative_sum(-(-groups.sizes_E // TILE), include_initial=True)
    is_used_M = jnp.arange(len(groups.experts_M)) < bounds_E1[-1]
    plan = Plan(jnp.where(is_used_M, groups.experts_M, len(w_ExIxO)), bounds_E1, None)  # type: ignore[arg-type]
    inputs, outputs = map(whole_tiles, w_ExIxO.shape[1:])
    padded = pad_to(a_PxI, None, inputs), pad_to(w_ExIxO, None, inputs, outputs)
    return _times(interpret, plan, *padded)[:, : w_ExIxO.shape[2]]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _times(interpret: bool, plan: Plan, a_PxI: Array, w_ExIxO: Array) -> Array:
    y = ShapeDtypeStruct((len(a_PxI), w_ExIxO.shape[2]), a_PxI.dtype)
    return grouped_matmul(plan, y.dtype, interpret, "pi,eio->po", [(a_PxI, w_ExIxO)], [y])[0]


def _back(
    interpret: bool, saved: tuple[Plan, Array, Array], d_PxO: Array
) -> tuple[None, Array, Array]:
    plan, a_PxI, w_ExIxO = saved
    matmul = partial(grouped_matmul, plan, a_PxI.dtype, interpret)
    (da_PxI,) = matmul("po,eio->pi", [(d_PxO, w_ExIxO)], [a_PxI])
    (dw_ExIxO,) = matmul("pi,po->eio", [(a_PxI, d_PxO)], [w_ExIxO])
    return None, da_PxI, dw_ExIxO


_times.defvjp(lambda interpret, *inputs: (_times(interpret, *inputs), inputs), _back)
