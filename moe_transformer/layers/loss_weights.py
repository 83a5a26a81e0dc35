"""Weights of auxiliary losses, which a step takes as arrays so that a new one compiles nothing."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from flax import nnx

from moe_transformer.core.context import Context
from moe_transformer.core.parameters import path_of


@dataclasses.dataclass(frozen=True)
class LossWeights:
    """An attribute of a layer."""

    items: tuple[tuple[str, float], ...]
    owner: str = ""

    @classmethod
    def of(cls, weights: Mapping[str, float]) -> Self:
        return cls(tuple(weights.items()))

    def read(self, context: Context) -> Mapping[str, Any]:
        """The step's arrays or, outside a step, the layer's own weights that are not 0."""
        return (context.loss_weights or {}).get(self.owner) or {n: w for n, w in self.items if w}


def collect_loss_weights(model: nnx.Module) -> dict[str, dict[str, float]]:
    """For `Context.loss_weights`. It tells each `LossWeights` in `model` which entry is its own."""
    found = {}
    for keys, module in list(nnx.iter_modules(model)):
        for name, weights in list(vars(module).items()):
            if isinstance(weights, LossWeights):
                setattr(module, name, LossWeights(weights.items, path := path_of((*keys, name))))
                found[path] = dict(weights.items)
    return found
