"""The expert FFN on any grouped matmul: permute, multiply each group by its expert, and unpermute.

P is the rows of all tiles, padding included. Rows move by gathers in both passes, so no sum
depends on the order of atomic additions.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from moe_transformer.core.packed import round_inputs
from moe_transformer.core.parameters import as_weight
from moe_transformer.core.weights import is_weight
from moe_transformer.kernels.activations import Activation, activate
from moe_transformer.kernels.moe.layout import Layout, lay_out, to_tiles, to_tokens
from moe_transformer.kernels.moe.reference import ExpertWeights

_PRODUCTS = "expert_products"
_KEEP_PRODUCTS = jax.checkpoint_policies.save_only_these_names(_PRODUCTS)


class Groups(NamedTuple):
    experts_M: Array
    """Each tile's expert."""
    sizes_E: Array
    """Each expert's assignments."""


GroupedMatmul = Callable[[Array, Array, Groups], Array]
"""(a_PxI, w_ExIxO, groups) -> [P, O] in a's dtype. A row in no group may become anything."""


def grouped_ffn(
    matmul: GroupedMatmul,
    rows: int,
    x_TxD: Array,
    ids_TxK: Array,
    gates_TxK: Array,
    w: ExpertWeights,
    act: Activation,
) -> Array:
    """Takes arrays or `Weight`s. Each expert's group is padded to a multiple of `rows`."""
    w, matmul = jax.tree.map(as_weight, w, is_leaf=is_weight), partial(_by_weight, matmul)
    layout, gates_MxR = lay_out(ids_TxK, gates_TxK, w.num_experts, rows)
    sizes_E = (ids_TxK[..., None] == jnp.arange(w.num_experts)).any(1).sum(0, jnp.int32)

    # The backward pass keeps only the pre-activations, and gathers x again.
    @partial(jax.checkpoint, policy=_KEEP_PRODUCTS)
    def run(
        x_TxD: Array, gates_P: Array, w: ExpertWeights, layout: Layout, groups: Groups
    ) -> Array:
        h_PxF = _permute(layout, x_TxD)
        for depth, layer in enumerate((w.first, *([w_ExFxF] for w_ExFxF in w.hidden_ExFxF))):
            products = checkpoint_name([matmul(h_PxF, m, groups) for m in layer], _PRODUCTS)
            products = [p.astype(jnp.float32) for p in products]
            for i, b_ExF in enumerate(() if depth else w.biases_ExF):
                products[i] = _biased(products[i], b_ExF.base(), layout, len(x_TxD))
            wide_PxF = activate(act, products)
            h_PxF = wide_PxF.astype(x_TxD.dtype)
        h_PxF = (wide_PxF * gates_P[:, None]).astype(x_TxD.dtype)
        return _unpermute(layout, matmul(h_PxF, w.out_ExFxD, groups))

    return run(x_TxD, gates_MxR.ravel(), w, layout, Groups(layout.experts_M, sizes_E))


def _by_weight(matmul: GroupedMatmul, a_PxI: Array, w: Any, groups: Groups) -> Array:
    """An adapter stays apart from its matrix."""
    if w.is_packed:
        y_PxO = matmul(round_inputs(a_PxI), w.base().astype(a_PxI.dtype), groups)
    else:
        y_PxO = matmul(a_PxI, w.base(), groups)
    if w.adapter:
        y_PxO += matmul(matmul(a_PxI, w.adapter[0], groups), w.adapter[1], groups)
    return y_PxO


def _biased(a_PxF: Array, b_ExF: Array, layout: Layout, tokens: int) -> Array:
    """The padding, whose gradient may be anything, gives the bias none."""
    b_MxRxF = jnp.where(layout.tokens_MxR[..., None] < tokens, b_ExF[layout.experts_M, None], 0)
    return a_PxF + b_MxRxF.reshape(a_PxF.shape)


@partial(jax.jit, static_argnums=(0, 5, 6))
def ragged_ffn(
    ragged_dot: Callable[[Array, Array, Array], Array],
    x_TxD: Array,
    ids_TxK: Array,
    gates_TxK: Array,
    w: ExpertWeights,
    act: Activation,
    interpret: bool,
) -> Array:
    """On a function like `lax.ragged_dot`, whose groups need no padding."""

    def matmul(a_PxI: Array, w_ExIxO: Array, groups: Groups) -> Array:
        return ragged_dot(a_PxI, w_ExIxO.astype(a_PxI.dtype), groups.sizes_E)

    return grouped_ffn(matmul, 1, x_TxD, ids_TxK, gates_TxK, w, act)


def tokamax_ragged_dot(a_PxI: Array, w_ExIxO: Array, sizes_E: Array) -> Array:
    """Its kernels only. Left to itself, it would fall back to `lax.ragged_dot`."""
    import tokamax

    kernels = ("mosaic", "triton") if importlib.util.find_spec("jax_triton") else ("mosaic",)
    return tokamax.ragged_dot(a_PxI, w_ExIxO, sizes_E, implementation=kernels)


def _transposes(f: Callable[..., Array], transpose: Callable[..., Array]) -> Callable[..., Array]:
    linear = jax.custom_vjp(f)
    linear.defvjp(
        lambda layout, a: (f(layout, a), layout),
        lambda layout, d: (None, transpose(layout, d)),
    )
    return linear


_permute, _unpermute = _transposes(to_tiles, to_tokens), _transposes(to_tokens, to_tiles)
