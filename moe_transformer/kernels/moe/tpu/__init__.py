"""The fused TPU kernel. docs/kernels.md explains the design."""

from functools import partial
from typing import Any

import jax
from jax import Array
from jax.experimental.pallas import tpu as pltpu

from moe_transformer.core.sharding import Device
from moe_transformer.kernels.activations import Activation
from moe_transformer.kernels.moe.layout import Layout, lay_out, pad_to
from moe_transformer.kernels.moe.reference import ExpertWeights, Options, Shapes, biases_as_channel
from moe_transformer.kernels.moe.tpu.passes import backward, forward
from moe_transformer.kernels.moe.tpu.plan import Plan, make_plan


def unsupported_reason(options: Options, shapes: Shapes, device: Device) -> str | None:
    x_TxD, w = jax.eval_shape(biases_as_channel, *shapes)
    if not (options.interpret or pltpu.is_tpu_device()):
        return "it needs a TPU"
    if w.hidden_ExFxF:
        return "it has no experts with several hidden layers"
    if not make_plan(x_TxD, 1, w, options.activation, options.interpret):
        return f"a width of {x_TxD.shape[1]} does not fit the chip's vector memory"
    return None


@partial(jax.jit, static_argnums=(4, 5))
def tpu_ffn(
    x_TxD: Array,
    ids_TxK: Array,
    gates_TxK: Array,
    w: ExpertWeights,
    act: Activation,
    interpret: bool,
) -> Array:
    channels, (x_TxD, w) = x_TxD.shape[1], biases_as_channel(x_TxD, w)
    plan = make_plan(x_TxD, ids_TxK.size, w, act, interpret)
    assert plan, "`unsupported_reason` has checked this width"
    layout, gates_MxR = lay_out(ids_TxK, gates_TxK, w.num_experts, plan.rows)
    # Zero columns give zero hidden units, which meet zero rows of w_out.
    weights = [pad_to(w_ExDxF, None, plan.width, plan.hidden) for w_ExDxF in w.first]
    weights.append(pad_to(w.out_ExFxD, None, plan.hidden, plan.width))
    return _ffn(plan, layout, x_TxD, gates_MxR, weights)[:, :channels]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _ffn(plan: Plan, layout: Layout, x_TxD: Array, gates_MxR: Array, weights: list[Array]) -> Array:
    return forward(plan, layout, x_TxD, gates_MxR, weights, save=False)[0]


def _ffn_with_residuals(plan: Plan, *inputs: Any) -> tuple[Array, tuple[Any, ...]]:
    layout, x_TxD, gates_MxR, weights = inputs
    y_TxD, products = forward(plan, layout, x_TxD, gates_MxR, weights, save=True)
    return y_TxD, (*inputs, products)


def _ffn_back(plan: Plan, saved: tuple[Any, ...], dy_TxD: Array) -> tuple[Any, ...]:
    layout, x_TxD, gates_MxR, weights, products = saved
    return None, *backward(plan, layout, x_TxD, gates_MxR, weights, products, dy_TxD)


_ffn.defvjp(_ffn_with_residuals, _ffn_back)
