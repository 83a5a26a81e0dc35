"""A weight as kernels take it: its stored array, the format of that, and any adapter."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Format(NamedTuple):
    """How a matrix is stored. kernels/native/src/formats.h has the same table."""

    dtype: Any
    pack: Callable[[Array], Array]
    """From float32 to what is stored."""
    unpack: Callable[[Array], Array] = lambda stored: stored
    """From what is stored to floats that plain JAX can multiply."""


FORMATS = {
    "float32": Format(jnp.float32, lambda matrix: matrix.astype(jnp.float32)),
    "bfloat16": Format(jnp.bfloat16, lambda matrix: matrix.astype(jnp.bfloat16)),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slice:
    """One layer's part of an array that is stacked over layers.

    XLA copies a slice that a foreign call or a gather reads, and in decoding that costs more than
    the arithmetic. A kernel that is given a `Slice` can index the stacked array instead.
    """

    stacked: Array
    layer: Array
    axis: int = dataclasses.field(default=0, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stacked.shape[: self.axis], *self.stacked.shape[self.axis + 1 :])

    @property
    def dtype(self) -> Any:
        return self.stacked.dtype


def sliced(array: Array | Slice) -> Array:
    """Returns the array that a `Slice` stands for. If nothing reads it, XLA never makes it."""
    if isinstance(array, Slice):
        return jax.lax.dynamic_index_in_dim(array.stacked, array.layer, array.axis, keepdims=False)
    return array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """It stands for the stored matrix plus, if it has an adapter `(a, b)`, `a @ b`."""

    stored: Any
    """An array, or a `Slice`."""
    adapter: tuple[Any, Any] | None = None
    format: str = dataclasses.field(default="float32", metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.stored.dtype

    @property
    def unpack(self) -> Callable[[Array], Array]:
        """An array that is not a declared weight may have a dtype that is not in the table."""
        return FORMATS.get(self.format, FORMATS["float32"]).unpack

    def base(self) -> Array:
        """Returns the matrix without its adapter."""
        return self.unpack(sliced(self.stored))

    def merged(self) -> Array:
        """Returns the matrix with its adapter added, which is a copy."""
        return self.base() + self.adapter[0] @ self.adapter[1] if self.adapter else self.base()


def is_weight(node: Any) -> bool:
    return isinstance(node, Weight)
