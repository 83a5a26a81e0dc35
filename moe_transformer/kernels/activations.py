"""The activations that feed-forward layers and experts can name."""

from collections.abc import Callable
from functools import partial

import jax
from jax import Array

Activation = Callable[[Array], Array]


def relu2(x: Array) -> Array:
    return jax.nn.relu(x) ** 2


ACTIVATIONS: dict[str, Activation] = {
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "relu2": relu2,
}
