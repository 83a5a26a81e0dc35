"""Stacks the training state of scanned layers, so that a step's program does not grow with depth.

A folded tree holds the arrays of a run of repeats as one, with a first axis over the repeats,
under the path of the first. Checkpoints and models never see that form.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from moe_transformer.errors import UserError
from moe_transformer.models import Model
from moe_transformer.models.stack import fold
from moe_transformer.parameters import arrays


class Folding:
    def __init__(self, model: Model) -> None:
        self._paths = set(arrays(model))
        self.model, self._runs = fold(model)

    def fold(self, tree: Any, stack: Callable[[Sequence[Any]], Any]) -> Any:
        """`tree`, with `stack` applied in every dict of arrays by path."""

        def folded(by_path: dict[str, Any]) -> dict[str, Any]:
            result = dict(by_path)
            for first, paths in self._runs.items():
                if first in result:
                    repeats = [result.pop(path) for path in paths]
                    result[first] = jax.tree.map(lambda *leaves: stack(leaves), *repeats)
            return result

        return self._each(folded, tree)

    def unfold(self, tree: Any, unstack: Callable[[Any], Sequence[Any]]) -> Any:
        def unfolded(by_path: dict[str, Any]) -> dict[str, Any]:
            result = dict(by_path)
            for first, paths in self._runs.items():
                if first in by_path:
                    leaves, shape = jax.tree.flatten(by_path[first])
                    parts = list(map(unstack, leaves))
                    for i, path in enumerate(paths):
                        result[path] = jax.tree.unflatten(shape, [part[i] for part in parts])
            return result

        return self._each(unfolded, tree)

    def per_repeat(self, inner: optax.GradientTransformation) -> optax.GradientTransformation:
        """Shows `inner` each repeat's own arrays. It must treat every array on its own."""

        def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
            inputs, results = (grads, state, params), []
            counts = {path: len(self._runs.get(path, ())) for path in grads}
            for count in sorted(set(counts.values())):
                own = [path for path in grads if counts[path] == count]
                part = self._each(lambda d, own=own: {p: d[p] for p in own if p in d}, inputs)
                axes = jax.tree.map(
                    lambda node: 0 if self._is_by_path(node) else None,
                    part,
                    is_leaf=self._is_by_path,
                )
                results.append(
                    (jax.vmap(inner.update, axes, axes[:2]) if count else inner.update)(*part)
                )
            return jax.tree.map(merge, (grads, state), *results, is_leaf=self._is_by_path)

        def merge(old: Any, *new: Any) -> Any:
            return {k: v for d in new for k, v in d.items()} if self._is_by_path(old) else new[0]

        return optax.GradientTransformation(inner.init, update)

    def _each(self, f: Callable[..., Any], *trees: Any) -> Any:
        return jax.tree.map(
            lambda first, *rest: f(first, *rest) if self._is_by_path(first) else first,
            *trees,
            is_leaf=self._is_by_path,
        )

    def _is_by_path(self, node: Any) -> bool:
        return isinstance(node, dict) and bool(node) and node.keys() <= self._paths


def stacked_layout(leaves: Sequence[jax.ShapeDtypeStruct]) -> jax.ShapeDtypeStruct:
    first = leaves[0]
    if any(leaf.dtype != first.dtype for leaf in leaves):
        raise UserError(
            "rules.dtype gives the repeats of a layer different dtypes, so they cannot run as one "
            f"loop. Give them one, or set model.scan_repeats above {len(leaves)}."
        )
    shape = (len(leaves), *first.shape)
    return jax.ShapeDtypeStruct(shape, first.dtype, sharding=_with_axis(first.sharding))


def move_in(leaves: Sequence[Array]) -> Array:
    """Stacks and frees them, so that the state is never held twice."""
    stacked = _placed(jnp.stack, _with_axis(leaves[0].sharding))(leaves)
    for leaf in leaves:
        leaf.delete()
    return stacked


def move_out(stacked: Array) -> Sequence[Array]:
    place: Any = stacked.sharding
    leaves = _placed(jnp.unstack, place.update(spec=PartitionSpec(*place.spec[1:])))(stacked)
    stacked.delete()
    return leaves


def _with_axis(place: Any) -> NamedSharding:
    return place.update(spec=PartitionSpec(None, *place.spec))


@functools.cache
def _placed(f: Callable[..., Any], place: NamedSharding) -> Callable[..., Any]:
    return jax.jit(f, out_shardings=place)
