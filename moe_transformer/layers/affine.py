"""A matrix with its bias."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.parameters import weight
from moe_transformer.core.sharding import Axes
from moe_transformer.kernels.linear import project


class Affine(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, fan_in: int, fan_out: int, axes: Axes, **options: Any):
        self.w = weight(rngs, (fan_in, fan_out), axes, **options)
        self.b = nnx.Param(jnp.zeros(fan_out))

    def __call__(self, x: Array) -> Array:
        return project(x, self.w, bias=self.b)
