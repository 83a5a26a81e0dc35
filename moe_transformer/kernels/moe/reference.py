"""What every back end of `expert_ffn` is given, and the oracle of what it must compute."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core.weights import Slice, Weight, is_weight
from moe_transformer.kernels.activations import Activation, activate


class ExpertWeights(NamedTuple):
    """Each is a `Weight` or an array."""

    in_ExDxF: Any
    gate_ExDxF: Any
    """None if the experts are not gated."""
    hidden_ExFxF: tuple[Any, ...]
    out_ExFxD: Any
    biases_ExF: tuple[Any, ...] = ()
    """None, or one for each of the `first` matrices."""

    @property
    def num_experts(self) -> int:
        return self.in_ExDxF.shape[0]

    @property
    def first(self) -> list[Any]:
        """The matrices that multiply x, in the order that `activate` takes their products."""
        return [self.in_ExDxF] if self.gate_ExDxF is None else [self.in_ExDxF, self.gate_ExDxF]

    @property
    def are_plain(self) -> bool:
        """Whether no matrix is packed or has an adapter."""
        weights = filter(is_weight, jax.tree.leaves(self, is_leaf=is_weight))
        return not any(w.adapter or w.is_packed for w in weights)

    def arrays(self) -> "ExpertWeights":
        """Returns plain ones as arrays."""
        return jax.tree.map(lambda w: w.base() if is_weight(w) else w, self, is_leaf=is_weight)


class Options(NamedTuple):
    activation: Activation
    interpret: bool = False


class Shapes(NamedTuple):
    """With a `jax.ShapeDtypeStruct` for each array."""

    x_TxD: Any
    w: ExpertWeights

    @classmethod
    def of(cls, x_TxD: Any, w: ExpertWeights) -> Self:
        def shape(array: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(array.shape, array.dtype)

        return jax.tree.map(shape, cls(x_TxD, w), is_leaf=is_weight)


def among_all_layers(ids: Array, weights: Any) -> tuple[Array, Any]:
    """Gives the experts of all stacked layers as one set, and the ids of this layer's among them.

    It does so if every `Weight` is a `Slice` that is not yet cut. Nothing is then copied.
    """
    leaves = jax.tree.leaves(weights, is_leaf=is_weight)
    if any(
        not isinstance(w.stored, Slice) or w.stored.part is not None or w.adapter for w in leaves
    ):
        return ids, weights
    experts, layer = leaves[0].shape[0], leaves[0].stored.layer

    def joined(w: Weight) -> Weight:
        return Weight(jax.lax.collapse(w.stored.stacked, 0, 2), format=w.format)

    ids = jnp.where((ids >= 0) & (ids < experts), ids + layer * experts, -1)
    return ids, jax.tree.map(joined, weights, is_leaf=is_weight)


def biases_as_channel(x_TxD: Array, w: ExpertWeights) -> tuple[Array, ExpertWeights]:
    """For a kernel with no biases: x gains a channel of ones, and each first matrix a row for it.

    The output then has one more channel, of zeros. Kernels pad their widths anyway.
    """
    if not w.biases_ExF:
        return x_TxD, w
    w_in, *w_gate = (
        jnp.concatenate([w_ExDxF, b_ExF[:, None].astype(w_ExDxF.dtype)], 1)
        for w_ExDxF, b_ExF in zip(w.first, w.biases_ExF, strict=True)
    )
    w_out = jnp.pad(w.out_ExFxD, ((0, 0), (0, 0), (0, 1)))
    x_TxD = jnp.pad(x_TxD, ((0, 0), (0, 1)), constant_values=1)
    return x_TxD, ExpertWeights(w_in, next(iter(w_gate), None), w.hidden_ExFxF, w_out)


def reference_ffn(
    x_TxD: Array,
    ids_TxK: Array,
    gates_TxK: Array,
    w: ExpertWeights,
    act: Activation,
    interpret: bool,
) -> Array:
    """Every expert runs on every token, and the router's choices pick from the results."""

    def matmul(a_ExTxI: Array, w_ExIxO: Array) -> Array:
        a_ExTxI, w_ExIxO = a_ExTxI.astype(x_TxD.dtype), w_ExIxO.astype(x_TxD.dtype)
        return jnp.matmul(a_ExTxI.astype(jnp.float32), w_ExIxO.astype(jnp.float32))

    # Selected, not multiplied by zero: a NaN that no expert was given must not spread.
    chosen_ExTxK = ids_TxK == jnp.arange(w.num_experts)[:, None, None]
    used_ExTx1 = chosen_ExTxK.any(-1, keepdims=True)
    gates_ExTx1 = jnp.where(chosen_ExTxK, gates_TxK.astype(jnp.float32), 0).sum(-1, keepdims=True)
    x_ExTxD = jnp.where(used_ExTx1, x_TxD.astype(jnp.float32), 0)

    products = [matmul(x_ExTxD, w_ExDxF) for w_ExDxF in w.first]
    for i, b_ExF in enumerate(w.biases_ExF):
        products[i] += b_ExF[:, None]
    h_ExTxF = activate(act, products)
    for w_ExFxF in w.hidden_ExFxF:
        h_ExTxF = act(matmul(h_ExTxF, w_ExFxF))
    y_ExTxD = gates_ExTx1 * matmul(h_ExTxF, w.out_ExFxD)
    return jnp.where(used_ExTx1, y_ExTxD, 0).sum(0).astype(x_TxD.dtype)
