"""The one dense and the one grouped matmul through which layers and routers use their weights."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.kernels.linear import grouped_linear, linear
from moe_transformer.parameters import weight
from moe_transformer.sharding import Axes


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
    y = linear(x, matrix_of(w), transposed=transposed, dtype=dtype, precision=precision)
    return y if bias is None else y + bias[...].astype(y.dtype)


def project_grouped(x: Array, w_ExIxO: nnx.Param | Array, ids: Array) -> Array:
    """Each vector of `x` times the matrix that its id names, in the dtype of `x`. -1 gives 0."""
    return grouped_linear(x, ids, matrix_of(w_ExIxO).astype(x.dtype))


class Affine(nnx.Module):
    """A matrix with its bias."""

    def __init__(self, rngs: nnx.Rngs, fan_in: int, fan_out: int, axes: Axes, **options: Any):
        self.w = weight(rngs, (fan_in, fan_out), axes, **options)
        self.b = nnx.Param(jnp.zeros(fan_out))

    def __call__(self, x: Array) -> Array:
        return project(x, self.w, bias=self.b)


def matrix_of(w: nnx.Param | Array) -> Array:
    """For a product that neither `project` nor `project_grouped` can take."""
    return w[...] if isinstance(w, nnx.Variable) else w
