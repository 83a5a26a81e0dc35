"""Multiplying by a layer's weights."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.kernels.linear import linear
from moe_transformer.parameters import weight
from moe_transformer.sharding import Axes


def project(x: Array, w: nnx.Param) -> Array:
    """`x @ w` in the dtype of `x`."""
    return linear(x, w[...])


class Affine(nnx.Module):
    """`x @ w + b` in the dtype of `x`."""

    def __init__(self, rngs: nnx.Rngs, fan_in: int, fan_out: int, axes: Axes, **options: Any):
        self.w = weight(rngs, (fan_in, fan_out), axes, **options)
        self.b = nnx.Param(jnp.zeros(fan_out))

    def __call__(self, x: Array) -> Array:
        return project(x, self.w) + self.b[...].astype(x.dtype)
