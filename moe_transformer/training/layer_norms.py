"""The norm of each layer's weights or gradients."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from moe_transformer.core.parameters import Arrays, is_packed, variables
from moe_transformer.models import Model
from moe_transformer.models.by_layer import LayerPaths, layer_order, layer_variables


class LayerNorms:
    """A layer counts with the norms around it. What no layer holds goes by its first name.

    Quantised matrices are left out.
    """

    def __init__(self, model: Model) -> None:
        paths = LayerPaths(model)
        layers = list(layer_order(model))
        owners = {path: _owner(path, set(layers)) for path in layer_variables(model, nnx.Param)}
        held = set(owners.values())
        self.names = [*sorted(held.difference(layers)), *(name for name in layers if name in held)]
        """The layers come last, in the order in which they run."""
        self._packed = {path for path, w in variables(model).items() if is_packed(w)}
        numbers = {name: i for i, name in enumerate(self.names)}
        self._numbers = paths.stack({p: np.int32(numbers[o]) for p, o in owners.items()}, np.stack)

    def __call__(self, params: Arrays) -> Array:
        """One for each of `names`, from some or all of the stacked parameters."""
        numbers = {
            path: own
            for path, own in self._numbers.items()
            if path in params and path not in self._packed
        }
        squares = [
            (params[path].astype(float) ** 2).sum(range(own.ndim, params[path].ndim)).ravel()
            for path, own in numbers.items()
        ]
        owners = np.concatenate([own.ravel() for own in numbers.values()])
        return jnp.sqrt(jax.ops.segment_sum(jnp.concatenate(squares), owners, len(self.names)))

    def named(self, norms: ArrayLike) -> dict[str, float]:
        return dict(zip(self.names, np.asarray(norms).tolist(), strict=True))


def _owner(path: str, layers: set[str]) -> str:
    parts = re.sub(r"_(pre|post|residual)/", "/", path).split("/")
    prefixes = ("/".join(parts[:n]) for n in range(len(parts), 0, -1))
    return next((prefix for prefix in prefixes if prefix in layers), parts[0])
