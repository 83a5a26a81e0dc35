"""The one dense and the one grouped matmul through which layers and routers use their weights."""

import functools
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.parameters import Adapted, weight
from moe_transformer.core.sharding import Axes
from moe_transformer.kernels.linear import grouped_linear, linear


def project(
    x: Array,
    w: nnx.Param | Array,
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
    times = functools.partial(linear, transposed=transposed, precision=precision)
    if isinstance(w, Adapted):
        first, second = (w.lora_b, w.lora_a) if transposed else (w.lora_a, w.lora_b)
        y = times(x, w.base[...], dtype=dtype) + times(
            times(x, first[...]), second[...], dtype=dtype
        )
    else:
        y = times(x, matrix_of(w), dtype=dtype)
    return y if bias is None else y + bias[...].astype(y.dtype)


def project_grouped(x: Array, w_ExIxO: Any, ids: Array) -> Array:
    """Each vector of `x` times the matrix that its id names, in the dtype of `x`. -1 gives 0.

    A triple is a matrix and its adapter's two.
    """
    if isinstance(w_ExIxO, Adapted):
        w_ExIxO = w_ExIxO.base, w_ExIxO.lora_a, w_ExIxO.lora_b
    if isinstance(w_ExIxO, tuple):
        w, a, b = (functools.partial(project_grouped, w_ExIxO=own, ids=ids) for own in w_ExIxO)
        return w(x) + b(a(x))
    return grouped_linear(x, ids, matrix_of(w_ExIxO))


class Affine(nnx.Module):
    """A matrix with its bias."""

    def __init__(self, rngs: nnx.Rngs, fan_in: int, fan_out: int, axes: Axes, **options: Any):
        self.w = weight(rngs, (fan_in, fan_out), axes, **options)
        self.b = nnx.Param(jnp.zeros(fan_out))

    def __call__(self, x: Array) -> Array:
        return project(x, self.w, bias=self.b)


def matrix_of(w: nnx.Param | Array) -> Array:
    """For a product that neither `project` nor `project_grouped` can take."""
    return w[...] if isinstance(w, nnx.Variable | Adapted) else w
