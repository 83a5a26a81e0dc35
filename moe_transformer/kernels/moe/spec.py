"""What a back end is asked to compute. It is hashable, and holds no array."""

from typing import Any, NamedTuple, Self

import jax

from moe_transformer.kernels.activations import Activation
from moe_transformer.kernels.moe.weights import Weights


class Spec(NamedTuple):
    activation: Activation
    interpret: bool = False


class Shapes(NamedTuple):
    """With a `jax.ShapeDtypeStruct` for each array."""

    x_TxD: Any
    w: Weights

    @classmethod
    def of(cls, x_TxD: Any, w: Weights) -> Self:
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), cls(x_TxD, w))
