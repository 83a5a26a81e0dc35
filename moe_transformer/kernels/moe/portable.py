"""The dropless tile loop: gather a few tiles of tokens, run their experts, add the results back.

It is plain JAX, so it runs on any device. The loop's length depends on the routing, which
automatic differentiation cannot reverse, so the backward pass is written out.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from moe_transformer.kernels.activations import Activation, activate
from moe_transformer.kernels.moe.reference import ExpertWeights
from moe_transformer.kernels.moe.tiles import (
    Groups,
    Step,
    StepShape,
    fold_steps,
    group_by_expert,
    max_rows,
    plan_steps,
)

# For each layer before w_out, its matrices or their products: two if it is gated, else one.
Layers = list[list[Array]]


class Inputs(NamedTuple):
    """Everything that gets a gradient."""

    x_TxD: Array
    gates_N: Array
    layers: Layers
    w_out_ExFxD: Array
    biases_ExF: tuple[Array, ...]


@partial(jax.jit, static_argnums=(4, 5))
def portable_ffn(
    x_TxD: Array,
    ids_TxK: Array,
    gates_TxK: Array,
    w: ExpertWeights,
    act: Activation,
    interpret: bool,
) -> Array:
    layers = [w.first, *([w_ExFxF] for w_ExFxF in w.hidden_ExFxF)]
    inputs = Inputs(x_TxD, gates_TxK.ravel(), layers, w.out_ExFxD, w.biases_ExF)
    return _ffn(act, group_by_expert(ids_TxK, w.num_experts), inputs)


def _forward(act: Activation, groups: Groups, inputs: Inputs, save: bool) -> tuple[Array, Layers]:
    """The output and, if `save`, every pre-activation, in the order of the steps."""
    x_TxD, gates_N, layers, w_out_ExFxD, biases_ExF = inputs
    matmul = partial(_matmul, x_TxD.dtype)
    k = len(gates_N) // len(x_TxD)

    def run(step: Step, carry: tuple[Array, Layers]) -> tuple[Array, Layers]:
        y_TxD, saved = carry
        h_BxRxF = _take(x_TxD, step.sources_BxR // k)
        products = []
        for layer in layers:
            products.append([matmul("bri,bio->bro", h_BxRxF, _matrices(w, step)) for w in layer])
            for i, b_ExF in enumerate(biases_ExF if len(products) == 1 else ()):
                products[0][i] += _matrices(b_ExF, step)[:, None]
            h_BxRxF = activate(act, products[-1])
        h_BxRxF *= _gates(gates_N, step)
        y_BxRxD = matmul("brf,bfd->brd", h_BxRxF, _matrices(w_out_ExFxD, step))
        if save:
            saved = jax.tree.map(partial(_store, step), saved, products)
        return _add(y_TxD, step.assignments_BxR // k, y_BxRxD), saved

    plan = _plan(inputs)
    rows = max_rows(gates_N.size, len(w_out_ExFxD), plan)
    saved = jax.tree.map(
        lambda w: lax.empty((rows, w.shape[2]), jnp.float32), layers if save else []
    )
    y_TxD, saved = fold_steps(run, (jnp.zeros(x_TxD.shape, jnp.float32), saved), groups, plan)
    return y_TxD.astype(x_TxD.dtype), saved


def _backward(
    act: Activation, residuals: tuple[Groups, Inputs, Layers], dy_TxD: Array
) -> tuple[None, Inputs]:
    groups, inputs, saved = residuals
    x_TxD, gates_N, layers, w_out_ExFxD, _ = inputs
    matmul = partial(_matmul, x_TxD.dtype)
    k = len(gates_N) // len(x_TxD)

    def run(step: Step, grads: Inputs) -> Inputs:
        def add_outer(dw_ExIxO: Array, a_BxRxI: Array, d_BxRxO: Array) -> Array:
            return _add(dw_ExIxO, step.experts_B, matmul("bri,bro->bio", a_BxRxI, d_BxRxO))

        def pull_back(d_BxRxO: Array, w_ExIxO: Array) -> Array:
            return matmul("bro,bio->bri", d_BxRxO, _matrices(w_ExIxO, step))

        gates_BxRx1 = _gates(gates_N, step)
        products = jax.tree.map(partial(_load, step), saved)
        hidden, vjps = zip(*(jax.vjp(partial(activate, act), p) for p in products), strict=True)
        layer_inputs, h_BxRxF = [_take(x_TxD, step.sources_BxR // k), *hidden[:-1]], hidden[-1]

        dy_BxRxD = _take(dy_TxD, step.sources_BxR // k)
        dw_out_ExFxD = add_outer(grads.w_out_ExFxD, h_BxRxF * gates_BxRx1, dy_BxRxD)
        dh_BxRxF = pull_back(dy_BxRxD, w_out_ExFxD)
        # dy . y equals dh . h, so the experts' outputs are neither saved nor recomputed.
        dgates_N = _add(grads.gates_N, step.assignments_BxR, (dh_BxRxF * h_BxRxF).sum(-1))
        dh_BxRxF *= gates_BxRx1
        dlayers = list(grads.layers)
        for i in reversed(range(len(layers))):
            (dproducts,) = vjps[i](dh_BxRxF)
            dlayers[i] = [
                add_outer(dw, layer_inputs[i], d)
                for dw, d in zip(dlayers[i], dproducts, strict=True)
            ]
            first, *rest = map(pull_back, dproducts, layers[i])
            dh_BxRxF = sum(rest, first)
        dx_TxD = _add(grads.x_TxD, step.assignments_BxR // k, dh_BxRxF)
        pairs = zip(grads.biases_ExF, dproducts, strict=False)
        dbiases = tuple(_add(db_ExF, step.experts_B, d.sum(1)) for db_ExF, d in pairs)
        return Inputs(dx_TxD, dgates_N, dlayers, dw_out_ExFxD, dbiases)

    zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, jnp.float32), inputs)
    grads = fold_steps(run, zeros, groups, _plan(inputs))
    return None, jax.tree.map(lambda grad, a: grad.astype(a.dtype), grads, inputs)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _ffn(act: Activation, groups: Groups, inputs: Inputs) -> Array:
    return _forward(act, groups, inputs, save=False)[0]


def _ffn_with_residuals(
    act: Activation, groups: Groups, inputs: Inputs
) -> tuple[Array, tuple[Groups, Inputs, Layers]]:
    y_TxD, saved = _forward(act, groups, inputs, save=True)
    return y_TxD, (groups, inputs, saved)


_ffn.defvjp(_ffn_with_residuals, _backward)


def _plan(inputs: Inputs) -> list[StepShape]:
    experts, hidden, width = inputs.w_out_ExFxD.shape
    return plan_steps(inputs.gates_N.size, experts, max(1, hidden * width))


def _matmul(dtype: jnp.dtype, spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def _take(array: Array, index: Array) -> Array:
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def _gates(gates_N: Array, step: Step) -> Array:
    """Zero in the padding, which keeps its repeated token out of the weights' gradients."""
    return gates_N.at[step.assignments_BxR].get(mode="fill", fill_value=0)[..., None]


def _matrices(w_ExIxO: Array, step: Step) -> Array:
    return _take(w_ExIxO, step.experts_B)


def _add(total: Array, index: Array, values: Array) -> Array:
    return total.at[index].add(values, mode="drop", wrap_negative_indices=False)


def _store(step: Step, saved_NxF: Array, product_BxRxF: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(
        saved_NxF, lax.collapse(product_BxRxF, 0, 2), step.start, axis=0
    )


def _load(step: Step, saved_NxF: Array) -> Array:
    rows_BRxF = lax.dynamic_slice_in_dim(saved_NxF, step.start, step.assignments_BxR.size)
    return rows_BRxF.reshape(*step.assignments_BxR.shape, saved_NxF.shape[1])
