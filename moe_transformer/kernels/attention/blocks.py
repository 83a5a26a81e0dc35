"""Flash attention in plain JAX on a static schedule: each pair of blocks that the band touches.

It cannot skip the pairs that lie in different documents, but the length of its loop is known.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from moe_transformer.kernels.attention.softmax import (
    Attended,
    Keys,
    Queries,
    Running,
    Scoring,
    absorb,
    as_cotangents,
    for_pull_back,
    normalized,
    nothing_seen,
    pull_back,
)

SCORES = 2**24
"""Of one step: enough to fill an accelerator."""


def block_attention(
    scoring: Scoring, halo: tuple[int, int], queries: Queries, keys: Keys
) -> Attended:
    """For arrays that start [B, G]. A query sees at most `halo` slots behind and ahead."""
    length, rows = keys.vectors.shape[2], queries.start.shape[2]
    most = min(math.isqrt(SCORES * length // queries.start.size), (sum(halo) + 1) // 2, length // 4)
    size = max(most // scoring.tile, 1) * scoring.tile
    count = -(-length // size)
    behind, ahead = (-(-slots // size) for slots in halo)
    pairs = [(i, j) for i in range(count) for j in range(count) if -behind <= j - i <= ahead]

    def cut(a: Array) -> Array:
        """[blocks, B, G, R, ...]. The padding is zeros, which as a span are empty."""
        more = (count * size - length) * a.shape[2] // length
        a = jnp.pad(a, [(0, more * (axis == 2)) for axis in range(a.ndim)])
        return jnp.moveaxis(a.reshape(*a.shape[:2], count, -1, *a.shape[3:]), 2, 0)

    attended = _sweep(scoring, np.array(pairs, np.int32), *jax.tree.map(cut, (queries, keys)))
    return jax.tree.map(lambda a: lax.collapse(jnp.moveaxis(a, 0, 2), 2, 4)[:, :, :rows], attended)


def _at(arrays: Any, index: Array) -> Any:
    return jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, keepdims=False), arrays)


def _put(array: Array, block: Array, index: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, block, index, 0)


def _meet(pair: Array, queries: Queries, keys: Keys) -> tuple[Queries, Keys, Array]:
    queries, size = _at(queries, pair[0]), keys.vectors.shape[3]
    return queries, _at(keys, pair[1]), queries.sees(pair[1] * size + jnp.arange(size))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sweep(scoring: Scoring, pairs: Any, queries: Queries, keys: Keys) -> Attended:
    def add(running: Running, pair: Array) -> tuple[Running, None]:
        own = absorb(_at(running, pair[0]), *_meet(pair, queries, keys), scoring)
        return jax.tree.map(partial(_put, index=pair[0]), running, own), None

    return normalized(*lax.scan(add, nothing_seen(queries, keys), pairs)[0])


def _sweep_and_save(scoring: Scoring, *inputs: Any) -> tuple[Attended, Any]:
    attended = _sweep(scoring, *inputs)
    return attended, (*inputs, attended)


def _sweep_back(scoring: Scoring, saved: Any, cotangents: Attended) -> tuple[None, Queries, Keys]:
    pairs, queries, keys, attended = saved
    outputs = for_pull_back(attended, cotangents)

    def add(grads: list[Array], pair: Array) -> tuple[list[Array], None]:
        parts = pull_back(_at(outputs, pair[0]), *_meet(pair, queries, keys), scoring)
        places = zip(grads, parts, (pair[0], pair[1], pair[1]), strict=True)
        return [_put(total, _at(total, i) + part, i) for total, part, i in places], None

    zeros = [jnp.zeros(a.shape, jnp.float32) for a in (queries.vectors, *keys[:2])]
    return None, *as_cotangents(queries, keys, *lax.scan(add, zeros, pairs)[0])


_sweep.defvjp(_sweep_and_save, _sweep_back)
