"""The `native` back end of `expert_ffn`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core.parameters import as_weight
from moe_transformer.core.sharding import Device
from moe_transformer.core.weights import Slice, is_weight
from moe_transformer.kernels.activations import ACTIVATIONS, Activation, ClampedSwiGLU
from moe_transformer.kernels.moe.portable import portable_ffn
from moe_transformer.kernels.moe.reference import ExpertWeights, Options, Shapes
from moe_transformer.kernels.moe.static import static_ffn
from moe_transformer.kernels.native import ffi
from moe_transformer.kernels.native.primitive import run_kernel

NATIVE_ACTIVATIONS = [ACTIVATIONS[name] for name in ("relu", "gelu", "gelu_tanh", "silu", "relu2")]
"""In the order of `Activation` in src/activations.h."""


def unsupported_reason(options: Options, shapes: Shapes, device: Device) -> str | None:
    if not (
        options.activation in NATIVE_ACTIVATIONS or isinstance(options.activation, ClampedSwiGLU)
    ):
        return "it has only the built-in activations"
    return ffi.unsupported_reason(device)


@partial(jax.jit, static_argnums=(4, 5))
def native_ffn(
    x_TxD: Array,
    ids_TxK: Array,
    gates_TxK: Array,
    w: ExpertWeights,
    act: Activation,
    interpret: bool,
) -> Array:
    """Takes arrays or `Weight`s. It reads a packed matrix, an adapter or a `Slice` as it is."""
    w = jax.tree.map(as_weight, w, is_leaf=is_weight)
    weights, tree = jax.tree.flatten(w, is_leaf=lambda node: isinstance(node, Slice))
    options, workspace = _options(w, act), (ids_TxK.size, x_TxD.shape[1])
    products = ids_TxK.size, sum(matrix.shape[2] for matrix in (*w.first, *w.hidden_ExFxF))

    def plain(x: Array, ids: Array, gates: Array, *weights: Array) -> Array:
        w = jax.tree.unflatten(tree, weights)
        if not w.are_plain:
            return static_ffn(x, ids, gates, w, act, False)
        return portable_ffn(x, ids, gates, w.arrays(), act, False)

    def forward(x: Array, *rest: Any, save: bool) -> tuple[list[Array], list[Array]]:
        shapes = x.shape, workspace, *[products] * save
        y_TxD, _, *saved = ffi.call("experts_forward", [x, *rest], shapes, *options)
        return [y_TxD.astype(x.dtype)], saved

    def backward(inputs: Any, saved: Any, dy: Any, wanted: Sequence[int]) -> list[Any]:
        x, ids, _, *weights = inputs
        each = (weight.shape if i in wanted else () for i, weight in enumerate(weights, 3))
        shapes = x.shape, workspace, ids.shape, *each
        dx_TxD, _, *grads = ffi.call("experts_backward", [*inputs, *saved, *dy], shapes, *options)
        return [dx_TxD, None, *grads]

    gates_TxK = gates_TxK.astype(jnp.float32)
    return run_kernel(plain, forward, backward, x_TxD, ids_TxK, gates_TxK, *weights)


def _options(w: ExpertWeights, act: Activation) -> tuple[float, ...]:
    """Returns those that src/experts.cc takes."""
    if isinstance(act, ClampedSwiGLU):
        units = len(NATIVE_ACTIVATIONS), act.limit, act.alpha
    else:
        units = NATIVE_ACTIVATIONS.index(act), 0, 0
    are_adapted = [bool(m.adapter) for m in (*w.first, *w.hidden_ExFxF, w.out_ExFxD)]
    return *units, w.gate_ExDxF is not None, *are_adapted
