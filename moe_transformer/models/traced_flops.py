"""Counts a layer's FLOPs from the trace of its call, with nothing run or compiled."""

import math
import os
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from moe_transformer.context import Context
from moe_transformer.layers import Layer

_SPARSE = tuple(f"moe_transformer/kernels/{name}" for name in ("moe/", "attention/", "delta_rule"))


class Bounds(NamedTuple):
    """On the forward FLOPs of a token."""

    least: float
    """Those of the matmuls that always run, outside the sparse kernels, which pad their work."""
    most: float
    """Those of all products. Infinite if a loop with matmuls runs as long as the data needs."""


def traced_flops(layer: Layer, width: int, length: int, *, causal: bool = True) -> Bounds:
    """On one document of this length, in evaluation."""

    def call(layer: Layer, x_BxLxD: jax.Array, ones_BxL: jax.Array) -> jax.Array:
        positions = ones_BxL.cumsum(1) - 1
        given: Any = {"tokens": ones_BxL, "tasks": 0 * ones_BxL, "causal": causal}
        given |= {"memory": x_BxLxD, "memory_segments": ones_BxL}
        if layer.reads_coordinates:
            given["coordinates"] = jnp.stack(divmod(positions, 3), -1)
        return layer(x_BxLxD, Context(positions=positions, segments=ones_BxL, **given))[0]

    inputs = jax.ShapeDtypeStruct((1, length, width), "f"), jax.ShapeDtypeStruct((1, length), "i")
    with mock.patch.dict(os.environ, MOE_NATIVE="0"):  # A foreign call cannot be seen into.
        least, most = _count(jax.make_jaxpr(call)(layer, *inputs).jaxpr) / length
    return Bounds(least, most)


def _count(jaxpr: Any) -> np.ndarray:
    total = np.zeros(2)
    for equation in jaxpr.eqns:
        own = _of_equation(equation)
        frames = getattr(equation.source_info.traceback, "frames", ()) if own[0] else ()
        is_sparse = any(
            frame.function_name == "grouped_linear" or any(p in frame.file_name for p in _SPARSE)
            for frame in frames
        )
        total += (0, own[1]) if is_sparse else own
    return total


def _of_equation(equation: Any) -> np.ndarray:
    name, params = equation.primitive.name, equation.params
    shapes = [getattr(v.aval, "shape", ()) for v in (*equation.invars[:2], *equation.outvars[:1])]
    if name == "dot_general":
        inner = math.prod(shapes[0][axis] for axis in params["dimension_numbers"][0][0])
        return np.full(2, 2.0 * math.prod(shapes[2]) * inner)
    if name == "conv_general_dilated":
        inner = math.prod(shapes[1]) // shapes[1][params["dimension_numbers"].rhs_spec[0]]
        return np.full(2, 2.0 * math.prod(shapes[2]) * inner)
    if name == "mul":
        return np.array([0, 2.0 * math.prod(shapes[2])])
    if name.startswith(("ragged_dot", "pallas_call", "ffi_call", "fft")):
        return np.array([0, math.inf])
    parts = np.array([*map(_count, jaxprs_in_params(params))]).reshape(-1, 2)
    if name == "cond":
        return np.array([parts[:, 0].min(), parts[:, 1].max()])
    if name == "while":
        return np.array([0, math.inf if parts.any() else 0])
    return parts.sum(0) * params.get("length", 1) if name == "scan" else parts.sum(0)
