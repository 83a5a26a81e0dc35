"""`expert_ffn`: its contract and its input checks."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import as_weight
from moe_transformer.core.sharding import target_device
from moe_transformer.core.weights import Weight
from moe_transformer.kernels.activations import Units, activation_of
from moe_transformer.kernels.choice import choose
from moe_transformer.kernels.moe.backends import require_supported, run_backend
from moe_transformer.kernels.moe.reference import ExpertWeights, Options, Shapes
from moe_transformer.kernels.moe.selection import ExpertsSpec


def expert_ffn(
    x: Array,
    expert_ids: Array,
    gates: Array,
    w_in: Array | Weight,
    w_out: Array | Weight,
    *,
    w_gate: Array | Weight | None = None,
    w_hidden: Sequence[Array | Weight] = (),
    b_in: Array | None = None,
    b_gate: Array | None = None,
    b_out: Array | None = None,
    activation: Units = "silu",
    backend: str = "auto",
    interpret: bool = False,
) -> Array:
    """y[t] = sum over k of gates[t, k] * expert(expert_ids[t, k])(x[t]). No token is dropped.

    Args:
        x: [T, D], float32 or bfloat16. Matmuls take operands of this dtype and add in float32.
        expert_ids: [T, K] integers. An id outside [0, E), such as -1, adds exactly zero.
        gates: [T, K].
        w_in: [E, D, F]. Like the other matrices, it is an array or what `weight` declared.
        w_out: [E, F, D].
        w_gate: [E, D, F]. If given, hidden = act(x @ w_gate) * (x @ w_in), else act(x @ w_in).
        w_hidden: further layers [E, F_i, F_i+1] before `w_out`, each followed by the activation.
        b_in, b_gate, b_out: [E, F], [E, F] and [E, D], added to the products with those matrices.
        activation: a name in `ACTIVATIONS`, or a `ClampedSwiGLU`.
        backend: a name in docs/kernels.md, or "auto" for one that suits the device.
        interpret: run a Pallas back end in its interpreter. Other back ends ignore it.

    Returns:
        [T, D] in x's dtype, differentiable in reverse mode in x, the gates and the weights.
    """
    options, device = Options(activation_of(activation), interpret), target_device()
    x, expert_ids, gates = jnp.asarray(x), jnp.asarray(expert_ids), jnp.asarray(gates)
    w = expert_weights(w_in, w_out, w_gate, w_hidden, b_in, b_gate)
    _check_arrays(x, expert_ids, gates, w)
    if b_out is not None:
        _check_shape("b_out", b_out, E=w.num_experts, D=x.shape[1])
    ids, shapes = expert_ids.astype(jnp.int32), Shapes.of(x, w)
    if backend == "auto":
        backend = choose(
            ExpertsSpec(activation, shapes, ids.shape[1], is_plain=w.are_plain), device
        ).kernel
    require_supported(backend, options, shapes, device)
    if ids.size == 0:
        return jnp.zeros_like(x)
    y = run_backend(backend, x, ids, gates, w, options)
    return y if b_out is None else add_output_bias(y, expert_ids, gates, b_out)


def expert_weights(
    w_in: Any,
    w_out: Any,
    w_gate: Any = None,
    w_hidden: Sequence[Any] = (),
    b_in: Any = None,
    b_gate: Any = None,
) -> ExpertWeights:
    """Gathers the arguments of `expert_ffn`, each as a `Weight`."""
    return ExpertWeights(
        as_weight(w_in),
        None if w_gate is None else as_weight(w_gate),
        tuple(map(as_weight, w_hidden)),
        as_weight(w_out),
        tuple(as_weight(b) for b in (b_in, b_gate) if b is not None),
    )


def add_output_bias(y: Array, ids: Array, gates: Array, b_ExD: Array) -> Array:
    """It needs no dispatch, and so no back end. The arrays may have any leading axes."""
    is_chosen = ids[..., None] == jnp.arange(len(b_ExD))
    gates_E = jnp.where(is_chosen, gates[..., None].astype(jnp.float32), 0).sum(-2)
    return (y + jnp.matmul(gates_E, b_ExD, precision="highest")).astype(y.dtype)


def _check_arrays(x: Array, ids: Array, gates: Array, w: ExpertWeights) -> None:
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise UserError(f"expert_ffn: expert_ids must be integers, not {ids.dtype}.")
    _check_shape("x", x, T=None, D=None)
    _check_shape("expert_ids", ids, T=x.shape[0], K=None)
    _check_shape("gates", gates, T=x.shape[0], K=ids.shape[1])
    _check_shape("w_in", w.in_ExDxF, E=None, D=x.shape[1], F=None)
    experts, width, hidden = w.in_ExDxF.shape
    if experts == 0:
        raise UserError(f"expert_ffn: w_in has shape {w.in_ExDxF.shape}, so there are no experts.")

    floats: dict[str, Any] = {"x": x, "gates": gates, "w_in": w.in_ExDxF, "w_out": w.out_ExFxD}
    if w.gate_ExDxF is not None:
        _check_shape("w_gate", w.gate_ExDxF, E=experts, D=width, F=hidden)
        floats["w_gate"] = w.gate_ExDxF
    if len(w.biases_ExF) not in (0, len(w.first)):
        raise UserError("expert_ffn: give b_in and, if there is a w_gate, b_gate, or neither.")
    for name, b_ExF in zip(("b_in", "b_gate"), w.biases_ExF, strict=False):
        _check_shape(name, b_ExF, E=experts, F=hidden)
        floats[name] = b_ExF
    for i, w_ExFxF in enumerate(w.hidden_ExFxF):
        _check_shape(f"w_hidden[{i}]", w_ExFxF, E=experts, F=hidden, F_next=None)
        floats[f"w_hidden[{i}]"] = w_ExFxF
        hidden = w_ExFxF.shape[2]
    _check_shape("w_out", w.out_ExFxD, E=experts, F=hidden, D=width)
    for name, array in floats.items():
        if array.dtype not in (jnp.float32, jnp.bfloat16):
            raise UserError(f"expert_ffn: {name} must be float32 or bfloat16, not {array.dtype}.")


def _check_shape(name: str, array: Any, **axes: int | None) -> None:
    """An axis given as None may have any size."""
    if array.ndim != len(axes) or any(
        want not in (None, size) for want, size in zip(axes.values(), array.shape, strict=True)
    ):
        wanted = ", ".join(a if size is None else f"{a}={size}" for a, size in axes.items())
        raise UserError(f"expert_ffn: {name} has shape {array.shape}, but must be [{wanted}].")
