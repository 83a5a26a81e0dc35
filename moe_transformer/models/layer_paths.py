"""Translates between stacked arrays and the path of each layer, as checkpoints and rules have it.

A stacked array goes by its path in the first repeat.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from moe_transformer.core.parameters import arrays, path_of
from moe_transformer.models.repeats import Repeats, unstack_tree


class LayerPaths:
    """Of a model after `stack_repeats`. It acts on every dict of arrays by path in a tree."""

    def __init__(self, model: nnx.Module) -> None:
        self.repeats = {
            path_of((*keys, names[0], path)): [path_of((*keys, name, path)) for name in names]
            for keys, loop in nnx.iter_graph(model)
            if isinstance(loop, Repeats)
            for names in loop.names
            for path in arrays(getattr(loop, names[0]))
        }
        """For each stacked array, its path in each repeat."""
        self._paths = set(arrays(model)).union(*self.repeats.values())

    def stack(self, tree: Any, stack: Callable[[Sequence[Any]], Any] | None = None) -> Any:
        """By default it consumes the arrays, so that they are never held twice."""

        def stacked(by_path: dict[str, Any]) -> dict[str, Any]:
            result = dict(by_path)
            for first in sorted(by_path.keys() & self.repeats):
                each = [result.pop(path) for path in self.repeats[first]]
                result[first] = jax.tree.map(lambda *leaves: (stack or _move_in)(leaves), *each)
            return result

        return self.map(stacked, tree)

    def unstack(self, tree: Any, unstack: Callable[[Any], Sequence[Any]] | None = None) -> Any:
        def unstacked(by_path: dict[str, Any]) -> dict[str, Any]:
            result = dict(by_path)
            for first in sorted(by_path.keys() & self.repeats):
                paths = self.repeats[first]
                each = unstack_tree(by_path[first], len(paths), unstack or _move_out)
                result |= zip(paths, each, strict=True)
            return result

        return self.map(unstacked, tree)

    def map(self, f: Callable[..., Any], *trees: Any) -> Any:
        return jax.tree.map(
            lambda first, *rest: f(first, *rest) if self.is_by_path(first) else first,
            *trees,
            is_leaf=self.is_by_path,
        )

    def is_by_path(self, node: Any) -> bool:
        return isinstance(node, dict) and bool(node) and node.keys() <= self._paths


def unstack_layout(stacked: jax.ShapeDtypeStruct) -> list[jax.ShapeDtypeStruct]:
    one = jax.ShapeDtypeStruct(stacked.shape[1:], stacked.dtype, sharding=_of_one(stacked.sharding))
    return [one] * len(stacked)


def _move_in(leaves: Sequence[Array]) -> Array:
    place: Any = leaves[0].sharding
    stacked = _placed(jnp.stack, place.update(spec=PartitionSpec(None, *place.spec)))(leaves)
    stacked.block_until_ready()  # Or every stack is allocated before any leaf is freed.
    for leaf in leaves:
        leaf.delete()
    return stacked


def _move_out(stacked: Array) -> Sequence[Array]:
    leaves = _placed(jnp.unstack, _of_one(stacked.sharding))(stacked)
    stacked.delete()
    return leaves


def _of_one(place: Any) -> NamedSharding:
    return place.update(spec=PartitionSpec(*place.spec[1:]))


@functools.cache
def _placed(f: Callable[..., Any], place: NamedSharding) -> Callable[..., Any]:
    return jax.jit(f, out_shardings=place)
