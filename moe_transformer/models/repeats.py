"""Repeated layers: their weights stacked as `[layers, ...]`, and the one loop that runs them."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.context import name_number
from moe_transformer.kernels import slices
from moe_transformer.layers import State, Stats
from moe_transformer.parameters import arrays, variables, with_arrays

MAX_PERIOD = 64
_BUFFER = nnx.Not(nnx.Param)
Modules = Mapping[str, Any]
Body = Callable[[Modules, Mapping[str, Any], Any, State], tuple[Any, State, dict[str, Stats]]]
"""One repeat: `(modules, numbers of their names, carry, state)` to `(carry, state, stats)`.
All but the carry go by the names in the first repeat."""


def find_repeats(blocks: Sequence[Any], least: int) -> Iterator[tuple[range, ...]]:
    """Splits the blocks into runs: `least` or more equal ranges of them, or else a single block."""

    def repeats(start: int, period: int) -> tuple[range, ...]:
        stop = start + period
        while blocks[stop : stop + period] == blocks[start : start + period]:
            stop += period
        return tuple(range(i, i + period) for i in range(start, stop, period))

    start = 0
    while start < len(blocks):
        periods = range(1, min(MAX_PERIOD, (len(blocks) - start) // least) + 1)
        runs = [run for period in periods if len(run := repeats(start, period)) >= least]
        run = max(runs, key=lambda run: run[-1].stop, default=(range(start, start + 1),))
        yield run
        start = run[-1].stop


class Repeats(nnx.Module):
    """Holds the modules of the first repeat, whose arrays are stacked over all the repeats.

    Training, evaluation and decoding all scan it, so a program does not grow with depth.
    A decode state is stacked as `[B, layers, ...]`, as it must start with the batch.
    """

    def __init__(self, repeats: Sequence[Modules]) -> None:
        self.names = tuple(zip(*repeats, strict=True))
        """For each module, its name in each repeat."""
        for names in self.names:
            modules = [own[name] for own, name in zip(repeats, names, strict=True)]
            values = jax.tree.map(_stack, *map(arrays, modules))
            setattr(self, names[0], with_arrays(modules[0], values))

    def __call__(
        self, body: Body, carry: Any, state: State, *, train: bool
    ) -> tuple[Any, State, dict[str, Stats]]:
        """The statistics go by each repeat's own names."""
        stacked = arrays(self)
        numbers = {names[0]: np.array([*map(name_number, names)]) for names in self.names}

        def step(loop: tuple[Any, State], inputs: Any) -> tuple[Any, Any]:
            (carry, state), (layer, numbers, values) = loop, inputs
            with slices.at_layer(layer):
                values = values or {path: slices.take(a, 0) for path, a in stacked.items()}
                own = with_arrays(self, values)
                old = jax.tree.map(lambda a: slices.take(a, _axis(a)), state)
                carry, new, stats = body(vars(own), numbers, carry, old)
                if state is not None:
                    state = jax.tree.map(lambda a, b: slices.put(a, b, _axis(a)), state, new)
            return (carry, state), (stats, arrays(own, _BUFFER) if train else {})

        # A gradient needs `scan` to do the slicing, and decoding needs to read weights in place.
        inputs = np.arange(len(self.names[0])), numbers, stacked if state is None else None
        (carry, state), (stats, buffers) = jax.lax.scan(step, (carry, state), inputs)
        for path, variable in variables(self, _BUFFER).items() if train else ():
            variable.set_value(buffers[path])
        each: dict[str, Stats] = {}
        for names in (names for names in self.names if names[0] in stats):
            leaves, tree = jax.tree.flatten(stats[names[0]])
            parts = [*map(jnp.unstack, leaves)]
            each |= {
                n: jax.tree.unflatten(tree, [p[i] for p in parts]) for i, n in enumerate(names)
            }
        return carry, state, each

    def init_state(self, init: Callable[[Modules], State]) -> State:
        def one(values: Any) -> State:
            return init(vars(with_arrays(self, values)))

        states = jax.vmap(one, axis_size=len(self.names[0]))(arrays(self))
        return jax.tree.map(lambda a: jnp.moveaxis(a, 0, _axis(a)), states)

    def view(self, name: str) -> nnx.Module | None:
        """One repeat's module, with a copy of its arrays. Setting one sets it here too."""
        for names in (names for names in self.names if name in names):
            graph, state = nnx.split(getattr(self, names[0]))
            view = functools.partial(_view, names.index(name))
            return nnx.merge(graph, nnx.map_state(view, state))
        return None


def _axis(stacked: Array) -> int:
    return min(stacked.ndim - 1, 1)


def _stack(*leaves: Any) -> Any:
    if isinstance(first := leaves[0], jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((len(leaves), *first.shape), first.dtype)
    return jnp.stack(leaves)


def _view(index: int, _: Any, stacked: nnx.Variable) -> nnx.Variable:
    if isinstance(value := stacked.get_raw_value(), jax.ShapeDtypeStruct):
        return stacked.replace(jax.ShapeDtypeStruct(value.shape[1:], value.dtype))
    write = functools.partial(stacked.set_value, index=index)
    kind = _writing_through(type(stacked))
    return kind.from_metadata(value[index], stacked.get_metadata() | {"write": write})


@functools.cache
def _writing_through(kind: Any) -> Any:
    class View(kind):
        def set_value(self, value: Any, **index: Any) -> None:
            super().set_value(value, **index)
            self.write(self.get_raw_value())

    return View
