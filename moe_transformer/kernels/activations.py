"""The activations that feed-forward layers and experts can name."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

Activation = Callable[[Array], Array]


@jax.custom_jvp
def gelu(x: Array) -> Array:
    """Written out, as Pallas compiles neither `jax.nn.gelu` nor the derivative of erf."""
    return (x * _normal_cdf(x)).astype(x.dtype)


@gelu.defjvp
def _gelu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    slope = _normal_cdf(x) + x * jnp.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return gelu(x), slope.astype(x.dtype) * dx


def _normal_cdf(x: Array) -> Array:
    return (1 + jax.lax.erf(x.astype(jnp.float32) * math.sqrt(0.5))) / 2


def relu2(x: Array) -> Array:
    return jax.nn.relu(x) ** 2


ACTIVATIONS: dict[str, Activation] = {
    "relu": jax.nn.relu,
    "gelu": gelu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "relu2": relu2,
}


def activate(act: Activation, products: Sequence[Array]) -> Array:
    """The hidden units, from x @ w_in and, if the layer is gated, x @ w_gate."""
    return act(products[0]) if len(products) == 1 else act(products[1]) * products[0]
