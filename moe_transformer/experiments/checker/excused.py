"""Takes out the layers that declare a broken promise, so that the others are still held to it."""

from typing import Any

from flax import nnx
from jax import Array

from moe_transformer.core.context import Context
from moe_transformer.layers import Layer, State, Stats
from moe_transformer.models.layer_kinds import declared_breaks
from moe_transformer.models.stack import Stack


class _Bypass(Layer):
    """Gives its input or, in a wrapping layer's place, runs the wrapped layers on all of it."""

    def __init__(self, layer: Layer) -> None:
        self.wrapped = nnx.data(getattr(layer, "inner", None))

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        return self.wrapped(x_BxLxD, context, state) if self.wrapped else (x_BxLxD, state, Stats())

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        return self.wrapped and self.wrapped.init_state(context, max_length, dtype)


def bypass_excused(module: nnx.Module, promise: str) -> None:
    for stack, name in _layers(module):
        if _declares(layer := getattr(stack, name), promise):
            setattr(stack, name, _Bypass(layer))


def has_unexcused(module: nnx.Module, promise: str) -> bool:
    return not all(_declares(getattr(*place), promise) for place in _layers(module))


def _layers(module: nnx.Module) -> list[tuple[nnx.Module, str]]:
    """Returns each layer's name after the module that holds it, the inner ones first."""
    stacks = [stack for _, stack in nnx.iter_graph(module) if isinstance(stack, Stack)]
    groups = [group for stack in stacks for group in stack._groups()]
    return [(owner, name) for owner, blocks in groups for block in blocks for name in block]


def _declares(layer: Layer, promise: str) -> bool:
    """Itself or by a part such as its router, but not by a layer that it wraps."""

    def count(module: Any) -> int:
        return sum(name == promise for _, name, _ in declared_breaks(module))

    return count(layer) > (count(layer.inner) if hasattr(layer, "inner") else 0)
