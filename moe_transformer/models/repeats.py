"""Repeated layers: their weights stacked as `[layers, ...]`, and the one loop that runs them."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.core.context import name_number
from moe_transformer.core.parameters import arrays, variables, with_arrays
from moe_transformer.kernels import slices
from moe_transformer.layers import State, Stats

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
                # A prefill may change the state's form, which then cannot be updated in place.
                if state is None or _form(new) == _form(old):
                    put = functools.partial(jax.tree.map, lambda a, b: slices.put(a, b, _axis(a)))
                    state, new = state and put(state, new), None
            return (carry, state), (stats, arrays(own, _BUFFER) if train else {}, new)

        # A gradient needs `scan` to do the slicing, and decoding needs to read weights in place.
        inputs = np.arange(len(self.names[0])), numbers, stacked if state is None else None
        (carry, state), (stats, buffers, replaced) = jax.lax.scan(step, (carry, state), inputs)
        for path, variable in variables(self, _BUFFER).items() if train else ():
            variable.set_value(buffers[path])
        each: dict[str, Stats] = {}
        for names in (names for names in self.names if names[0] in stats):
            each |= zip(names, unstack_tree(stats[names[0]], len(names)), strict=True)
        return carry, _batch_first(replaced) if replaced else state, each

    def init_state(self, init: Callable[[Modules], State]) -> State:
        def one(values: Any) -> State:
            return init(vars(with_arrays(self, values)))

        return _batch_first(jax.vmap(one, axis_size=len(self.names[0]))(arrays(self)))

    def unstack(self) -> Iterator[tuple[str, nnx.Module]]:
        """Each repeat's modules by name, with copies of their arrays."""
        for names in self.names:
            each = unstack_tree(arrays(first := getattr(self, names[0])), len(names))
            yield from ((n, with_arrays(first, own)) for n, own in zip(names, each, strict=True))


def _axis(stacked: Array) -> int:
    return min(stacked.ndim - 1, 1)


def _form(state: State) -> Any:
    return jax.tree.map(lambda a: (jnp.shape(a), jnp.result_type(a)), state)


def _stack(*leaves: Any) -> Any:
    if isinstance(first := leaves[0], jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((len(leaves), *first.shape), first.dtype)
    return jnp.stack(leaves)


def unstack_tree(tree: Any, count: int, unstack: Callable[[Any], Any] = jnp.unstack) -> list[Any]:
    """A tree for each of the `count` repeats."""
    leaves, shape = jax.tree.flatten(tree)
    parts = [*map(unstack, leaves)]
    return [jax.tree.unflatten(shape, [part[i] for part in parts]) for i in range(count)]


def _batch_first(stacked: State) -> State:
    return jax.tree.map(lambda a: jnp.moveaxis(a, 0, _axis(a)), stacked)
