"""Repeated blocks: their weights stacked as `[layers, ...]`, and the one loop that runs them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.core.context import Context, name_number
from moe_transformer.core.parameters import KernelParam, arrays, variables, with_arrays
from moe_transformer.core.weights import Slice, sliced
from moe_transformer.layers import State, Stats
from moe_transformer.layers.attention.kv_cache import KVCache
from moe_transformer.models.pipeline import Layers, Result, through_stages

_BUFFER = nnx.Not(nnx.Param)
Block = tuple[str, ...]
"""The names of the layers that read the same input."""
Body = Callable[[Mapping[str, Any], Mapping[str, Any], Any, Context, State], tuple[Any, State, Any]]
"""One repeat: `(modules, numbers of their names, stream, context, state)` to `(stream, state,
stats)`. Modules, numbers, states and statistics go by the names in the first repeat."""
_NUMBERS = "/numbers"  # No array has this path.


def part_names(block: Block) -> tuple[str, ...]:
    """Returns the names of a block's residual rule, of its two norms, and of its layers."""
    return f"{block[0]}_residual", f"{block[0]}_pre", f"{block[0]}_post", *block


class Repeats(nnx.Module):
    """Holds the modules of the first repeat, whose arrays are stacked over all the repeats.

    Training, evaluation and decoding all scan it, so a program does not grow with depth.
    A decode state is stacked as `[B, layers, ...]`, as it must start with the batch.
    """

    def __init__(self, repeats: Sequence[Sequence[Block]], modules: Mapping[str, Any]) -> None:
        self.blocks = tuple(repeats[0])
        parts = [[name for block in blocks for name in part_names(block)] for blocks in repeats]
        self.names = tuple(zip(*parts, strict=True))
        """For each module, its name in each repeat."""
        for names in self.names:
            each = [arrays(modules[name]) for name in names]
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)
            setattr(self, names[0], with_arrays(modules[names[0]], stacked))

    def __contains__(self, name: str) -> bool:
        return any(name in names for names in self.names)

    def locate(self, name: str) -> tuple[nnx.Module, int]:
        """Returns the module that stands for the part of this name, and that part's repeat."""
        names = next(names for names in self.names if name in names)
        return getattr(self, names[0]), names.index(name)

    def __call__(
        self, body: Body, stream: Any, context: Context, state: State
    ) -> tuple[Any, State, dict[str, Stats]]:
        """Scans `body`. The statistics go by each repeat's own names."""
        numbers = {names[0]: np.array([*map(name_number, names)]) for names in self.names}
        scan = functools.partial(self._scan if state is None else self._scan_in_place, body)
        if state is not None:
            state = {name: state[name] for block in self.blocks for name in block}
        layers = arrays(self) | {_NUMBERS: numbers}
        stream, state, stats, buffers = through_stages(scan, layers, stream, context, state)
        for path, variable in variables(self, _BUFFER).items() if buffers else ():
            variable.set_value(buffers[path])
        by_name: dict[str, Stats] = {}
        for names in (names for names in self.names if names[0] in stats):
            by_name.update(zip(names, unstack_tree(stats[names[0]], len(names)), strict=True))
        return stream, state, by_name

    def init_state(self, init: Callable[[Mapping[str, Any]], State]) -> State:
        def one(values: Any) -> State:
            return init(vars(with_arrays(self, values)))

        return _batch_first(jax.vmap(one, axis_size=len(self.names[0]))(arrays(self)))

    def _scan(
        self, body: Body, layers: Layers, stream: Any, context: Context, state: None
    ) -> Result:
        """For whole documents. Gradients need `scan`'s own slices. Kernels still read in place."""
        stacked = jax.lax.stop_gradient({p: layers[p] for p in variables(self, KernelParam)})

        def step(stream: Any, inputs: Any) -> tuple[Any, Any]:
            layer, values = inputs
            slices = {path: Slice(a, layer, part=values[path]) for path, a in stacked.items()}
            repeat = with_arrays(self, values | slices)
            stream, _, stats = body(vars(repeat), values[_NUMBERS], stream, context, None)
            return stream, (stats, arrays(repeat, _BUFFER) if context.train else {})

        stream, (stats, buffers) = jax.lax.scan(step, stream, (_indices(layers), layers))
        return Result(stream, None, stats, buffers)

    def _scan_in_place(
        self, body: Body, layers: Layers, stream: Any, context: Context, state: State
    ) -> Result:
        """For decoding. Kernels read the weights and the KV caches where they are."""

        def step(carry: tuple[Any, State], inputs: Any) -> tuple[Any, Any]:
            (stream, state), (layer, numbers) = carry, inputs
            values: dict[str, Any] = {}
            for path, variable in variables(self).items():
                part = Slice(layers[path], layer)
                values[path] = part if isinstance(variable, KernelParam) else sliced(part)
            old = {name: _take(stacked, layer) for name, stacked in state.items()}
            stream, new, stats = body(
                vars(with_arrays(self, values)), numbers, stream, context, old
            )
            # A prefill may change a state's form, which then cannot be updated in place.
            replaced = {name: new[name] for name in new if form_of(new[name]) != form_of(old[name])}
            updated = {name: _put(state[name], new[name], layer) for name in new.keys() - replaced}
            return (stream, state | updated), (stats, replaced)

        inputs = _indices(layers), layers[_NUMBERS]
        (stream, state), (stats, replaced) = jax.lax.scan(step, (stream, state), inputs)
        return Result(stream, state | _batch_first(replaced), stats, {})


def _indices(layers: Layers) -> np.ndarray:
    return np.arange(len(jax.tree.leaves(layers)[0]))


def unstack_tree(tree: Any, count: int, unstack: Callable[[Any], Any] = jnp.unstack) -> list[Any]:
    """Returns a tree for each of the `count` repeats."""
    leaves, shape = jax.tree.flatten(tree)
    parts = [*map(unstack, leaves)]
    return [jax.tree.unflatten(shape, [part[i] for part in parts]) for i in range(count)]


def _take(state: State, layer: Array) -> State:
    if isinstance(state, KVCache):
        return state._replace(layer=layer)
    return jax.tree.map(lambda a: jax.lax.dynamic_index_in_dim(a, layer, _axis(a), False), state)


def _put(state: State, new: State, layer: Array) -> State:
    if isinstance(state, KVCache):
        return new._replace(layer=None)
    put = jax.lax.dynamic_update_index_in_dim
    return jax.tree.map(lambda stacked, part: put(stacked, part, layer, _axis(stacked)), state, new)


def _axis(stacked: Array) -> int:
    return min(stacked.ndim - 1, 1)


def form_of(tree: Any) -> Any:
    return jax.tree.map(lambda a: f"{jnp.result_type(a)}{list(jnp.shape(a))}", tree)


def _batch_first(stacked: State) -> State:
    return jax.tree.map(lambda a: jnp.moveaxis(a, 0, _axis(a)), stacked)
