"""The one dense and the one grouped matmul through which layers and routers use their weights."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core import sharding
from moe_transformer.core.packed import round_inputs
from moe_transformer.core.parameters import as_weight
from moe_transformer.core.weights import Weight, sliced
from moe_transformer.kernels import few_rows
from moe_transformer.kernels.moe.layout import lay_out
from moe_transformer.kernels.native import ffi
from moe_transformer.kernels.native.linear import native_grouped_linear, native_linear

MAX_ROWS = 512


def project(
    x: Array,
    w: nnx.Param | Weight | Array,
    *,
    bias: nnx.Param | None = None,
    transposed: bool = False,
    dtype: Any = None,
    precision: Any = None,
) -> Array:
    """`x @ w + bias`, or with `w.T`. Operands have the dtype of `x`, as by default the result has.

    Where a result decides a route, ask for `precision="highest"`: by default an accelerator rounds
    float32 operands, which is enough to change a choice.
    """
    weight, dtype = as_weight(w), dtype or x.dtype
    # A kernel's plain twin must not close over arrays.
    unpack, flips = weight.unpack, transposed != weight.is_transposed
    rounds, is_packed = weight.is_packed and not flips, weight.is_packed
    are_few = weight.ndim == 2 and 0 < math.prod(x.shape[:-1]) <= few_rows.MOST_ROWS
    are_few &= sharding.target_device().platform == "gpu"

    def plain(x: Array, stored: Array) -> Array:
        matrix = unpack(stored).astype(x.dtype if is_packed or not are_few else stored.dtype)
        x, matrix = round_inputs(x) if rounds else x, matrix.mT if flips else matrix
        if are_few:
            y = few_rows.matmul(x.reshape(-1, x.shape[-1]), matrix, precision)
            return y.reshape(*x.shape[:-1], -1).astype(dtype)
        return jnp.matmul(x, matrix, precision=precision, preferred_element_type=dtype)

    fits = weight.ndim == 2 and x.shape[-1:] == (weight.shape[transposed],)
    if fits and ffi.takes_whole(x, weight) and (rounds or not weight.is_packed):
        y = native_linear(plain, x, weight.stored, weight.shape[not transposed], flips, dtype)
    else:
        y = plain(x, sliced(weight.stored))
    if weight.adapter:
        first, second = reversed(weight.adapter) if transposed else weight.adapter
        times = functools.partial(project, transposed=transposed, precision=precision)
        y += times(times(x, first), second, dtype=dtype)
    return y if bias is None else y + bias[...].astype(y.dtype)


def project_grouped(x_BxLxI: Array, w_ExIxO: nnx.Param | Weight | Array, ids: Array) -> Array:
    """[B, L, O]: each token times the matrix that its id names, or 0 for the id -1.

    Its work follows the tokens and not the experts. Inside a `shard_map` or on one device, any
    axes may stand for [B, L].
    """
    weight = as_weight(w_ExIxO)
    unpack, rounds = weight.unpack, weight.is_packed

    def plain(x: Array, ids: Array, stored: Array) -> Array:
        return _in_tiles(unpack, round_inputs(x) if rounds else x, ids, stored)

    if ffi.takes_whole(x_BxLxI, weight):
        y_BxLxO = native_grouped_linear(plain, x_BxLxI, ids, weight.stored, weight.shape[-1])
    else:
        stored = (sliced(weight.stored),)
        y_BxLxO = sharding.per_shard(plain, ("batch", "length"), x_BxLxI, ids, replicated=stored)
    if weight.adapter:
        first, second = weight.adapter
        y_BxLxO += project_grouped(project_grouped(x_BxLxI, first, ids), second, ids)
    return y_BxLxO


# Each tile's copy of its matrix is not kept for the backward pass.
@functools.partial(jax.checkpoint, static_argnums=0)
def _in_tiles(unpack: Any, x_BxLxI: Array, ids_BxL: Array, w_ExIxO: Array) -> Array:
    ids_Tx1, experts = ids_BxL.reshape(-1, 1), len(w_ExIxO)
    rows = min(MAX_ROWS, 1 << ((len(ids_Tx1) - 1) // (2 * experts)).bit_length())
    layout, _ = lay_out(ids_Tx1, jnp.zeros(ids_Tx1.shape), experts, rows)
    x_TxI = x_BxLxI.reshape(len(ids_Tx1), -1)
    w_MxIxO = unpack(w_ExIxO[layout.experts_M]).astype(x_TxI.dtype)
    y_MxRxO = x_TxI.at[layout.tokens_MxR].get(mode="fill", fill_value=0) @ w_MxIxO
    y = y_MxRxO.reshape(-1, y_MxRxO.shape[-1])
    return y.at[layout.rows_TxK.reshape(ids_BxL.shape)].get(mode="fill", fill_value=0)
