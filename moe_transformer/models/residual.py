"""The rule of the residual stream: what passes between blocks, and how a block uses it."""

from typing import Any, ClassVar, NamedTuple, TypeAlias

from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.registry import register

Stream: TypeAlias = Any
"""A pytree of scalars, and of arrays that start with `[B, L]`. Its shapes never change."""


class Place(NamedTuple):
    """Where in its stack an instance of a rule stands."""

    block: int
    """From 0. The instance that reads the stack's output has the number `blocks`."""
    blocks: int
    writes: bool
    """False for the output, and for a block whose result starts the stream again, as `timing`'s."""


class Residual(nnx.Module):
    """A stack makes one for each block, and one more that starts the stream and reads its end.

    A rule must treat each token alone, as it has no state in decoding.
    """

    sections: ClassVar[tuple[type[Section], ...]] = ()
    """The config sections that it reads."""

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs, place: Place):
        pass

    def start(self, x_BxLxD: Array) -> Stream:
        """Returns the stream that holds only `x`."""
        raise NotImplementedError

    def prepare(self, stream: Stream, context: Context) -> Any:
        """Does work that `read` and `write` share. Both get its result in place of the stream."""
        return stream

    def read(self, stream: Stream, context: Context) -> Array:
        """Returns `[B, L, D]`: the block's input, before its norm, in the dtype that `x` had."""
        raise NotImplementedError

    def write(self, stream: Stream, y_BxLxD: Array, context: Context) -> Stream:
        """Returns the stream with the block's output in it."""
        raise NotImplementedError


@register.residual
class Add(Residual):
    """One vector for each token, to which each block adds its output."""

    def start(self, x_BxLxD: Array) -> Stream:
        return x_BxLxD

    def read(self, stream: Stream, context: Context) -> Array:
        return stream

    def write(self, stream: Stream, y_BxLxD: Array, context: Context) -> Stream:
        return y_BxLxD + stream
