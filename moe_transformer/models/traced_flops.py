"""Counts a layer's FLOPs from the trace of its call, with nothing run or compiled."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.layers import Layer

_SPARSE = tuple(f"moe_transformer/kernels/{name}" for name in ("moe/", "attention/", "delta_rule"))
Shape = tuple[int, ...] | None
_DECLARED = (*_SPARSE, "moe_transformer/layers/attention/", "layers/moe/expert_parallel")
"""The files whose loops do work that our own layers declare."""
_LOOPS = {"while": "a while_loop", "pallas_call": "a Pallas kernel"}


class Bounds(NamedTuple):
    """On the forward FLOPs of a token."""

    least: float
    """Those of the matmuls that always run, outside the sparse kernels, which pad their work."""
    most: float
    """Those of all products. Infinite if a loop with matmuls runs as long as the data needs."""


def traced_flops(layer: Layer, width: int, length: int, *, causal: bool = True) -> Bounds:
    """On one document of this length, in evaluation."""
    least, most = _count(_trace(layer, width, length, causal, None)) / length
    return Bounds(least, most)


def counted_flops(layer: Layer, width: int, length: int, image_shape: Shape) -> float:
    """Returns `Bounds.least`, on a text or else on an image, as the layer allows.

    It raises if no trace can tell, as that is no reason to take the work for free.
    """
    inputs: list[tuple[int, Shape]] = [(length, None)]
    if image_shape:
        inputs.append((math.prod(image_shape), image_shape))
    errors = []
    for (tokens, shape), causal in itertools.product(inputs, (True, False)):
        try:
            jaxpr = _trace(layer, width, tokens, causal, shape)
        except Exception as error:  # A user's own layer may raise anything.
            errors.append(error)
            continue
        if loop := _uncounted_loop(jaxpr):
            raise _uncountable(
                layer, f"its trace does not show how often the matmuls in {loop} run"
            )
        return _count(jaxpr)[0] / tokens
    cause = f"{type(errors[0]).__name__}: {errors[0]}".splitlines()[0].rstrip(".")
    reason = f"its call fails on one row of {length} tokens of width {width} ({cause})"
    raise _uncountable(layer, reason) from errors[0]


def _uncountable(layer: Layer, reason: str) -> UserError:
    return UserError(
        f"the FLOPs of {type(layer).__name__} cannot be counted: {reason}. Give it a method "
        "mixing_flops(length) that returns a token's FLOPs other than products with weights."
    )


def _trace(layer: Layer, width: int, length: int, causal: bool, image_shape: Shape) -> Any:
    def call(layer: Layer, x_BxLxD: jax.Array, ones_BxL: jax.Array) -> jax.Array:
        positions = ones_BxL.cumsum(1) - 1
        given: Any = {"tokens": ones_BxL, "tasks": 0 * ones_BxL, "causal": causal}
        given |= {"memory": x_BxLxD, "memory_segments": ones_BxL, "image_shape": image_shape}
        if layer.reads_coordinates or image_shape:
            given["coordinates"] = jnp.stack(divmod(positions, 3), -1)
        return layer(x_BxLxD, Context(positions=positions, segments=ones_BxL, **given))[0]

    inputs = jax.ShapeDtypeStruct((1, length, width), "f"), jax.ShapeDtypeStruct((1, length), "i")
    return jax.make_jaxpr(call)(layer, *inputs).jaxpr


def _count(jaxpr: Any) -> np.ndarray:
    total = np.zeros(2)
    for equation in jaxpr.eqns:
        own = _of_equation(equation)
        total += (0, own[1]) if own[0] and _is_within(equation, _SPARSE) else own
    return total


def _uncounted_loop(jaxpr: Any) -> str | None:
    """Names a loop or a kernel with matmuls, if there is one that is not our own."""
    for equation in jaxpr.eqns:
        bodies, name = list(jaxprs_in_params(equation.params)), equation.primitive.name
        if not bodies or _is_within(equation, _DECLARED):
            continue
        if name in _LOOPS and any(_count(body)[0] for body in bodies):
            return _LOOPS[name]
        if loop := next(filter(None, map(_uncounted_loop, bodies)), None):
            return loop
    return None


def _is_within(equation: Any, files: tuple[str, ...]) -> bool:
    """Whether it was called through `project_grouped`, or one of these files."""
    return any(
        frame.function_name == "project_grouped" or any(file in frame.file_name for file in files)
        for frame in getattr(equation.source_info.traceback, "frames", ())
    )


def _of_equation(equation: Any) -> np.ndarray:
    name, params = equation.primitive.name, equation.params
    shapes = [getattr(v.aval, "shape", ()) for v in (*equation.invars[:2], *equation.outvars[:1])]
    if name == "native_kernel":  # A foreign call cannot be seen into, but its plain twin can.
        return _count(jax.make_jaxpr(params["op"].plain)(*(v.aval for v in equation.invars)).jaxpr)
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
