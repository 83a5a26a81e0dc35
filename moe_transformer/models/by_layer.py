"""A model by each layer's own path, as rules and checkpoints address it.

The model holds a stacked array under its path in the first repeat. Nothing here copies one.
"""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.core.allocator import release_freed_memory
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import (
    WeightParam,
    arrays,
    is_packed,
    path_of,
    variables,
    with_arrays,
)
from moe_transformer.models.repeats import Repeats, unstack_tree
from moe_transformer.models.stack import Stack
from moe_transformer.models.stacked_arrays import allocated, inserter
from moe_transformer.models.views import one_layer

BATCH_BYTES = 2**26
"""How much `fill` asks for at once."""
_M = TypeVar("_M", bound=nnx.Module)
Keys = tuple[str, ...]
"""The way to an array in a tree. That of a weight is its path alone."""


def shared_modules(model: nnx.Module) -> Iterator[tuple[nnx.Module, list[str]]]:
    """Yields each module as it is held, with the path of each layer that it stands for."""
    held = dict(nnx.iter_modules(model))
    for keys, module in held.items():
        depth = next((n for n in range(len(keys)) if isinstance(held.get(keys[:n]), Repeats)), None)
        if depth is not None:
            repeats: Any = held[keys[:depth]]
            names = next(names for names in repeats.names if names[0] == keys[depth])
            yield module, [path_of((*keys[:depth], name, *keys[depth + 1 :])) for name in names]
        elif not isinstance(module, Repeats):
            yield module, [path_of(keys)]


def for_each(paths: Sequence[str], value_of: Callable[[str], Any]) -> Any:
    """Returns a variable for a shared module, in which each of its layers sees its own value."""
    values = np.stack([value_of(path) for path in paths])
    return nnx.data(nnx.Variable(values if len(paths) > 1 else values[0]))


def layer_modules(model: nnx.Module) -> dict[str, Any]:
    """Returns every module by its path, to be read. A stacked one has shapes for its arrays."""
    by_path: dict[str, Any] = {}
    for module, paths in shared_modules(model):
        if len(paths) > 1:
            module = with_arrays(module, {p: _layer_shape(a) for p, a in arrays(module).items()})
        by_path |= dict.fromkeys(paths, module)
    return by_path


def layer_variables(model: nnx.Module, kind: Any = ...) -> dict[str, nnx.Variable]:
    """Returns the variables that pass the NNX filter `kind`, with shapes for stacked arrays."""
    repeats, by_path = LayerPaths(model).repeats, dict[str, nnx.Variable]()
    for path, variable in variables(model, kind).items():
        if path in repeats:
            variable = variable.replace(_layer_shape(variable.get_raw_value()))
        by_path |= dict.fromkeys(repeats.get(path, [path]), variable)
    return dict(sorted(by_path.items()))


def placeholders(model: nnx.Module) -> dict[str, np.ndarray]:
    """Returns arrays of each layer's shapes and dtypes, which take no memory."""
    shapes = {path: v.get_raw_value() for path, v in layer_variables(model).items()}
    return {path: np.broadcast_to(np.zeros((), a.dtype), a.shape) for path, a in shapes.items()}


def in_bfloat16(model: _M, paths: Collection[str]) -> _M:
    """Returns an abstract model in which the matrices of these paths are bfloat16.

    A stacked one is so only if all of its layers are listed.
    """
    repeats, shapes = LayerPaths(model).repeats, arrays(model)
    for path, matrix in variables(model, WeightParam).items():
        if not is_packed(matrix) and all(
            layer_path in paths for layer_path in repeats.get(path, [path])
        ):
            shapes[path] = jax.ShapeDtypeStruct(shapes[path].shape, jnp.bfloat16)  # type: ignore[assignment]
    return with_arrays(model, shapes)


def layer_order(module: nnx.Module, prefix: str = "") -> Iterator[str]:
    """Yields the paths of the layers of each stack in `module`, in the order that they finish."""
    # Flax sorts attributes by name, which puts a decoder before the encoder that feeds it.
    for name, stack in sorted(vars(module).items(), key=lambda item: item[0] != "encoder"):
        for block in stack.blocks if isinstance(stack, Stack) else ():
            for layer in block:
                repeats = stack._repeats_with(layer)
                held = repeats.locate(layer)[0] if repeats else getattr(stack, layer)
                yield from layer_order(held, f"{prefix}{name}/{layer}/")
                yield f"{prefix}{name}/{layer}"


def in_model_order(model: nnx.Module, paths: Iterable[str]) -> list[str]:
    """Sorts paths by the layers that they are in, and then with `moe_2` before `moe_16`."""
    places = {path: place for place, path in enumerate(layer_order(model))}

    def key(path: str) -> tuple[int, list[int | str]]:
        layer = path
        while layer and layer not in places:
            layer = layer.rpartition("/")[0]
        pieces = [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", path)]
        return places.get(layer, len(places)), pieces

    return sorted(paths, key=key)


def by_keys(tree: Any) -> dict[Keys, Any]:
    """Flattens a tree. A named tuple has the keys of the dict that Orbax stores in its place."""
    return {keys_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def keys_of(path: Sequence[Any]) -> Keys:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


@dataclasses.dataclass(frozen=True)
class _Place:
    leaf: int
    repeat: int | None = None


class LayerPaths:
    """Translates every dict of arrays by path in a tree, such as an optimizer's state."""

    def __init__(self, model: nnx.Module) -> None:
        self.repeats: dict[str, list[str]] = {}
        """For each stacked array, its path in each repeat."""
        for keys, module in nnx.iter_modules(model):
            for names in module.names if isinstance(module, Repeats) else ():
                for path in arrays(getattr(module, names[0])):
                    paths = [path_of((*keys, name, path)) for name in names]
                    self.repeats[paths[0]] = paths
        self._paths = set(arrays(model)).union(*self.repeats.values())

    def stack(self, tree: Any, stack: Callable[[Sequence[Any]], Any]) -> Any:
        """For small arrays, or inside `jit`."""

        def stacked(by_path: dict[str, Any]) -> dict[str, Any]:
            result = dict(by_path)
            for first, paths in self.repeats.items():
                each = [result.pop(path) for path in paths if path in result]
                if each and (len(each) < len(paths) or len({*map(jax.tree.structure, each)}) > 1):
                    raise treated_unalike(first)
                if each:
                    result[first] = jax.tree.map(lambda *leaves: stack(leaves), *each)
            return result

        return self.map(stacked, tree)

    def unstack(self, tree: Any, unstack: Callable[[Any], Sequence[Any]]) -> Any:
        """`unstack` gives what stands for each layer's part of an array."""

        def unstacked(by_path: dict[str, Any]) -> dict[str, Any]:
            result = dict(by_path)
            for first in sorted(by_path.keys() & self.repeats):
                paths = self.repeats[first]
                result.update(
                    zip(paths, unstack_tree(by_path[first], len(paths), unstack), strict=True)
                )
            return result

        return self.map(unstacked, tree)

    def shapes(self, tree: Any) -> Any:
        """Returns a tree of shapes and shardings with an entry for each layer."""
        return self.unstack(tree, lambda stacked: [one_layer(stacked, 0)] * len(stacked))

    def fill(self, tree: Any, read: Callable[[dict[Keys, Any]], Mapping[Keys, Array]]) -> Any:
        """Reads each layer's arrays straight into place, a few at a time, and consumes `tree`.

        `read` is given shapes with their shardings. What it leaves out stays as `tree` has it or,
        where that has only a shape, is zero.
        """
        leaves, structure = jax.tree.flatten(tree)
        shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for a in leaves]

        def repeats(place: _Place) -> list[_Place]:
            return [_Place(place.leaf, repeat) for repeat in range(len(shapes[place.leaf]))]

        numbered = jax.tree.unflatten(structure, map(_Place, range(len(leaves))))
        places = by_keys(self.unstack(numbered, repeats))
        for batch in _batches(by_keys(self.shapes(jax.tree.unflatten(structure, shapes)))):
            for keys, array in read(batch).items():
                leaf, repeat = places[keys].leaf, places[keys].repeat
                if repeat is not None:
                    insert = inserter(shapes[leaf].sharding)
                    array = insert(allocated(leaves[leaf]), array, np.int32(repeat))
                leaves[leaf] = jax.block_until_ready(array)
            release_freed_memory()
        return jax.tree.unflatten(structure, map(allocated, leaves))

    def fill_on_host(self, shapes: Any, read_into: Callable[[dict[Keys, np.ndarray]], None]) -> Any:
        """As `fill`, for one CPU device. It takes over the memory that `read_into` has filled."""
        buffers = jax.tree.map(_aligned_zeros, shapes)

        def layers(stacked: np.ndarray) -> list[np.ndarray]:
            return [stacked[repeat, ...] for repeat in range(len(stacked))]

        read_into(by_keys(self.unstack(buffers, layers)))
        release_freed_memory()
        return jax.device_put(buffers, jax.tree.map(lambda a: a.sharding, shapes), may_alias=True)

    def map(self, f: Callable[..., Any], *trees: Any) -> Any:
        """Applies `f` to each dict by path."""
        return jax.tree.map(
            lambda first, *rest: f(first, *rest) if self.is_by_path(first) else first,
            *trees,
            is_leaf=self.is_by_path,
        )

    def only(self, tree: Any, paths: Collection[str]) -> Any:
        """Returns the tree without the other paths."""
        return self.map(lambda by_path: {p: a for p, a in by_path.items() if p in paths}, tree)

    def merge(self, like: Any, parts: Sequence[Any]) -> Any:
        """Joins trees that each have some of the paths of `like`. The rest is the first one's."""

        def merged(old: Any, *new: Any) -> Any:
            if self.is_by_path(old):
                return {path: array for part in new for path, array in part.items()}
            return new[0]

        return jax.tree.map(merged, like, *parts, is_leaf=self.is_by_path)

    def is_by_path(self, node: Any) -> bool:
        return isinstance(node, dict) and bool(node) and node.keys() <= self._paths


def treated_unalike(path: str) -> UserError:
    return UserError(
        f"the layers that are stacked with {path} are not all treated alike, as when an optimizer "
        "goes by a layer's number. Set model.scan_repeats above the number of layers."
    )


def _layer_shape(stacked: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(stacked.shape[1:], stacked.dtype)


def _batches(shapes: Mapping[Keys, Any]) -> Iterator[dict[Keys, Any]]:
    batch, size = dict[Keys, Any](), 0
    for keys, shape in shapes.items():
        batch[keys], size = shape, size + shape.size * shape.dtype.itemsize
        if size >= BATCH_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _aligned_zeros(like: Any) -> np.ndarray:
    """JAX copies an array that does not start at a multiple of 64 bytes."""
    size = like.size * like.dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(like.dtype).reshape(like.shape)
