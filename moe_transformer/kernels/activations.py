"""The activations that feed-forward layers and experts can name."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core.errors import UserError, suggest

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


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU:
    """gpt-oss's hidden units: g · sigmoid(alpha · g) · (u + 1), with g ≤ limit and |u| ≤ limit."""

    limit: float = 7.0
    alpha: float = 1.702

    def __call__(self, gate: Array) -> Array:
        gate = jnp.where(gate > self.limit, self.limit, gate)
        return gate * jax.nn.sigmoid(self.alpha * gate)

    def linear(self, up: Array) -> Array:
        limit = self.limit  # Not `clip`, which halves the gradient at a bound that bfloat16 hits.
        return jnp.where(up > limit, limit, jnp.where(up < -limit, -limit, up)) + 1


Units = str | ClampedSwiGLU
"""An activation's name, or one that has parameters."""


def activation_of(units: Units) -> Activation:
    if isinstance(units, str) and units not in ACTIVATIONS:
        raise UserError(f"{units!r} is not an activation. {suggest(units, ACTIVATIONS)}")
    return ACTIVATIONS[units] if isinstance(units, str) else units


def activate(act: Activation, products: Sequence[Array]) -> Array:
    """The hidden units, from x @ w_in and, if the layer is gated, x @ w_gate."""
    if len(products) == 2 and isinstance(act, ClampedSwiGLU):
        return act(products[1]) * act.linear(products[0])
    return act(products[0]) if len(products) == 1 else act(products[1]) * products[0]
