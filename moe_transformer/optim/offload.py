"""Keeps an optimizer's moments in host memory, and brings them to the device one at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from moe_transformer.core.sharding import HOST_MEMORY, in_memory_of, shards
from moe_transformer.models.by_layer import LayerPaths

Update = Callable[[Any, Any], Any]
"""`(changing, given)` to a new `changing`. It treats each array, and each layer, on its own."""


def on_host(state: Any, paths: LayerPaths) -> Any:
    """Returns the layout of an optimizer's state, with all but its vectors in host memory."""

    def placed(leaf: Any) -> Any:
        mesh = leaf.sharding.mesh
        # A device that is only compiled for names no memories, and JAX would drop the kind.
        if isinstance(mesh, Mesh) and not mesh.local_devices[0].addressable_memories():
            mesh = mesh.abstract_mesh
        sharding = NamedSharding(mesh, leaf.sharding.spec, memory_kind=HOST_MEMORY)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    def of_path(path: str, own: Any) -> Any:
        return jax.tree.map(lambda a: placed(a) if a.ndim > 1 + (path in paths.repeats) else a, own)

    return paths.map(lambda by_path: {p: of_path(p, own) for p, own in by_path.items()}, state)


def has_host_arrays(tree: Any) -> bool:
    return any(
        jax.typeof(leaf).memory_space == jax.memory.Space.Host for leaf in jax.tree.leaves(tree)
    )


def in_pieces(update: Update, paths: LayerPaths, changing: Any, given: Any) -> Any:
    """`update`, for one path and one layer at a time where `changing` has arrays on the host.

    `changing` starts with the parameters.
    """
    if not has_host_arrays(changing):
        return update(changing, given)

    def with_transfers(changing: Any, given: Any) -> Any:
        new = update(jax.device_put(changing, jax.memory.Space.Device), given)
        return jax.tree.map(in_memory_of, changing, new)

    offloaded = [path for path in changing[0] if has_host_arrays(paths.only(changing, [path]))]
    others = changing[0].keys() - offloaded
    results = [update(*paths.only((changing, given), others))] if others else []
    for path in offloaded:
        own = paths.only((changing, given), [path])
        if path in paths.repeats:
            results.append(_by_layer(with_transfers, paths, len(paths.repeats[path]), *own))
            continue
        if results:  # Or else the scheduler would fetch all the moments at once.
            own, results[-1] = lax.optimization_barrier((own, results[-1]))
        results.append(with_transfers(*own))
    return paths.merge(changing, results)


def _by_layer(update: Update, paths: LayerPaths, layers: int, changing: Any, given: Any) -> Any:
    """Each stage works on one of its own layers, in place. What has no path changes only once."""
    stages = shards("layers", jax.sharding.get_abstract_mesh())

    def each(f: Callable[..., Array], *trees: Any) -> Any:
        """On the arrays by path. The others are the first tree's."""
        return paths.map(lambda *by_path: jax.tree.map(f, *by_path), *trees)

    def one(layer: Array, current: Any) -> Any:
        take = functools.partial(lax.dynamic_index_in_dim, index=layer, axis=1, keepdims=False)
        put = functools.partial(lax.dynamic_update_index_in_dim, index=layer, axis=1)
        old = each(lambda _, a: take(a), (changing, given), (current, given))
        return each(lambda new, a: put(a, new), update(*old), current)

    changing, given = each(lambda a: a.reshape(stages, -1, *a.shape[1:]), (changing, given))
    new = lax.fori_loop(0, layers // stages, one, changing)
    return each(lambda a: lax.collapse(a, 0, 2), new)
