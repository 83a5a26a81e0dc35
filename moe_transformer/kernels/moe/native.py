"""The `native` back end of `expert_ffn`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core.sharding import Device
from moe_transformer.kernels.activations import ACTIVATIONS, Activation, ClampedSwiGLU
from moe_transformer.kernels.moe.portable import portable_ffn
from moe_transformer.kernels.moe.reference import ExpertWeights, Options, Shapes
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
    matrices, tree = jax.tree.flatten(w)
    if isinstance(act, ClampedSwiGLU):
        units = len(NATIVE_ACTIVATIONS), act.limit, act.alpha
    else:
        units = NATIVE_ACTIVATIONS.index(act), 0, 0
    options = *units, w.gate_ExDxF is not None, len(w.biases_ExF)
    workspace = ids_TxK.size, x_TxD.shape[1]
    products = ids_TxK.size, sum(matrix.shape[2] for matrix in (*w.first, *w.hidden_ExFxF))
    shapes = [x_TxD.shape, workspace, ids_TxK.shape, *(matrix.shape for matrix in matrices)]

    def plain(x: Array, ids: Array, gates: Array, *matrices: Array) -> Array:
        return portable_ffn(x, ids, gates, jax.tree.unflatten(tree, matrices), act, False)

    def forward(*inputs: Array, save: bool) -> tuple[list[Array], list[Array]]:
        y_TxD, _, *saved = ffi.call(
            "experts_forward", inputs, [*shapes[:2], *[products] * save], *options
        )
        return [y_TxD.astype(inputs[0].dtype)], saved

    def backward(*inputs_saved_and_dy: Sequence[Array]) -> list[Any]:
        inputs = jax.tree.leaves(inputs_saved_and_dy)
        dx_TxD, _, *grads = ffi.call("experts_backward", inputs, shapes, *options)
        return [dx_TxD, None, *grads]

    gates_TxK = gates_TxK.astype(jnp.float32)
    return run_kernel(plain, forward, backward, x_TxD, ids_TxK, gates_TxK, *matrices)
