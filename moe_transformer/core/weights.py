"""A weight as kernels take it: its stored array, the format of that, and any adapter."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core import packed
from moe_transformer.core.sharding import on_cpu

BITS = jnp.uint16
"""What holds the bits of bfloat16 numbers that XLA must leave as they are."""


class Format(NamedTuple):
    """How a matrix is stored. kernels/native/src/formats.h has the same table."""

    dtype: Any
    pack: Callable[[Array], Array]
    """From float32 to what is stored."""
    unpack: Callable[[Array], Array] = lambda stored: stored
    """From what is stored to floats that plain JAX can multiply."""
    block_bytes: int = 0
    """If it is one of core/packed.py, the last axis of what is stored."""


FORMATS = {
    "float32": Format(jnp.float32, lambda matrix: matrix.astype(jnp.float32)),
    "bfloat16": Format(jnp.bfloat16, lambda matrix: matrix.astype(jnp.bfloat16)),
    "int8": Format(jnp.uint8, packed.pack_int8, packed.unpack_int8, 544),
    "int4": Format(jnp.uint8, packed.pack_int4, packed.unpack_int4, 304),
    "mxfp4": Format(jnp.uint8, packed.pack_mxfp4, packed.unpack_mxfp4, 272),
}
PACKED = {row.block_bytes: name for name, row in FORMATS.items() if row.block_bytes}
"""The packed formats, by the bytes in their blocks."""


def format_of(stored: Any) -> str:
    """Returns the name of the format that a matrix is stored in."""
    if stored.dtype == jnp.uint8 and len(stored.shape) > 2 and stored.shape[-1] in PACKED:
        return PACKED[stored.shape[-1]]
    return stored.dtype.name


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
    part: Array | None = None
    """The slice as `scan` cut it. Gradients then go through this, and not through `stacked`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stacked.shape[: self.axis], *self.stacked.shape[self.axis + 1 :])

    @property
    def dtype(self) -> Any:
        return jnp.dtype(jnp.bfloat16) if self.stacked.dtype == BITS else self.stacked.dtype


def as_bits(array: Array) -> Array:
    """On a CPU, XLA widens a whole bfloat16 array to move any part of it, but not integers."""
    return array.view(BITS) if array.dtype == jnp.bfloat16 and on_cpu() else array


def from_bits(array: Array) -> Array:
    return array.view(jnp.bfloat16) if array.dtype == BITS else array


def sliced(array: Array | Slice) -> Array:
    """Returns the array that a `Slice` stands for. If nothing reads it, XLA never makes it."""
    if not isinstance(array, Slice):
        return array
    if array.part is not None:
        return array.part
    return from_bits(jax.lax.dynamic_index_in_dim(array.stacked, array.layer, array.axis, False))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """It stands for the stored matrix plus, if it has an adapter `(a, b)`, `a @ b`."""

    stored: Any
    """An array, or a `Slice`."""
    adapter: tuple[Any, Any] | None = None
    format: str = dataclasses.field(default="float32", metadata={"static": True})
    is_transposed: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether its transpose is what was packed, as of a table whose rows give logits."""

    @property
    def is_packed(self) -> bool:
        return self.format in PACKED.values()

    @property
    def shape(self) -> tuple[int, ...]:
        if not self.is_packed:
            return self.stored.shape
        *leading, inputs, outputs = packed.unpacked_shape(self.stored.shape)
        return (*leading, outputs, inputs) if self.is_transposed else (*leading, inputs, outputs)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """That of `base`."""
        return jnp.dtype(jnp.float32) if self.is_packed else self.stored.dtype

    @property
    def unpack(self) -> Callable[[Array], Array]:
        """An array that is not a declared weight may have a dtype that is not in the table."""
        return FORMATS.get(self.format, FORMATS["float32"]).unpack

    def base(self) -> Array:
        """Returns the matrix without its adapter."""
        matrix = self.unpack(sliced(self.stored))
        return matrix.mT if self.is_transposed else matrix

    def rows(self, ids: Array) -> Array:
        """Returns `merged()[ids]`, and unpacks only the blocks that hold those."""
        if self.is_transposed:
            tiles = self.unpack(sliced(self.stored)[ids // packed.TILE][..., None, :, :])
            rows = jnp.take_along_axis(tiles, (ids % packed.TILE)[..., None, None], -1)[..., 0]
        elif isinstance(self.stored, Slice) and self.stored.part is None and not self.is_packed:
            rows = self.stored.stacked[self.stored.layer, ids]
        else:
            rows = self.base()[ids]
        return rows + self.adapter[0][ids] @ self.adapter[1] if self.adapter else rows

    def merged(self) -> Array:
        """Returns the matrix with its adapter added, which is a copy."""
        return self.base() + self.adapter[0] @ self.adapter[1] if self.adapter else self.base()


def is_weight(node: Any) -> bool:
    return isinstance(node, Weight)
