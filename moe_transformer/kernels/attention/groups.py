"""Attention in which a query sees only those keys of its span that are in its group.

Sorted by group and then by slot, they are one run of keys. A later token can move that run, but
cannot change what is in it. M counts the groups that one key may be in.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core.errors import UserError
from moe_transformer.kernels.attention.softmax import (
    Attended,
    Keys,
    Queries,
    Scoring,
    masked_attention,
    merge,
)
from moe_transformer.kernels.attention.spans import Span, fold, from_streams, to_streams
from moe_transformer.kernels.attention.tiles import tiled_attention


class Groups(NamedTuple):
    """Ids below `size`. -1 is no group."""

    queries_BxLxH: Array
    keys_BxSxGxM: Array
    size: int


class Limit(NamedTuple):
    """Which of its group's keys a query sees."""

    shared_first: bool = False
    """Whether the first key of a span is in every group."""
    capacity: int | None = None
    latest: bool = True
    """Whether those kept are the nearest to the query, or the earliest."""

    def ranks(self, members: Array, so_far: Array) -> tuple[Array, Array, Array]:
        """The ranks seen, from and before, among a span's `members`, and whether its first key is.

        `so_far` of the members are no later than the query. Neither count has the shared key.
        """
        shared = int(self.shared_first)
        start, stop = jnp.zeros_like(members), members + shared
        if self.capacity and self.latest:
            stop = jnp.minimum(
                stop, jnp.maximum(so_far + shared + self.capacity // 2, self.capacity)
            )
            start = jnp.maximum(stop - self.capacity, 0)
        elif self.capacity:
            stop = jnp.minimum(stop, self.capacity)
        return jnp.maximum(start - shared, 0), stop - shared, start == 0


def group_attention(
    q_BxLxHxC: Array,
    k_BxSxGxC: Array,
    v_BxSxGxC: Array,
    span: Span,
    groups: Groups,
    limit: Limit,
    scoring: Scoring,
    key: Array | None = None,
) -> Attended:
    """[B, L, H, ...] in float32. Work follows the number of pairs that are seen."""
    queries, keys = to_streams(q_BxLxHxC, k_BxSxGxC, v_BxSxGxC, span, scoring, key)
    (_, length, heads, _), kv_heads = q_BxLxHxC.shape, k_BxSxGxC.shape[2]
    own = fold(span.own[..., None].repeat(heads, -1), kv_heads)
    ids = jnp.where(queries.stop > queries.start, fold(groups.queries_BxLxH, kv_heads), -1)
    key_ids = groups.keys_BxSxGxM.swapaxes(1, 2)
    rest = queries._replace(start=jnp.minimum(queries.start + limit.shared_first, queries.stop))
    attend = _by_mask if length == 1 else partial(_by_sorting, groups.size)
    attended, sees_first = attend(rest, keys, own, ids, key_ids, limit, scoring)
    if limit.shared_first:
        one, other = jax.tree.map(lambda a: a[:, :, :, None], (queries, _take(keys, queries.start)))
        first = masked_attention(one, other, (sees_first & (ids >= 0))[..., None, None], scoring)
        attended = merge(attended, jax.tree.map(lambda a: a[:, :, :, 0], first))
    return from_streams(attended, length)


def earlier_in_group(all_ids_BxSxH: Array, ids_BxLxH: Array, span: Span) -> Array:
    """[B, L, H]: for each query, the earlier queries of its span that are in its group."""
    slots = all_ids_BxSxH.shape[1]
    slots_Sx1, start, own = jnp.arange(slots)[:, None], span.start[..., None], span.own[..., None]
    if ids_BxLxH.shape[1] == 1:
        earlier_BxSxH = (all_ids_BxSxH == ids_BxLxH) & (start <= slots_Sx1) & (slots_Sx1 < own)
        return earlier_BxSxH.sum(1, keepdims=True)
    codes = jnp.sort(all_ids_BxSxH * slots + slots_Sx1, 1, stable=False)
    search = jax.vmap(jax.vmap(jnp.searchsorted, 1, 1))
    return search(codes, ids_BxLxH * slots + own) - search(codes, ids_BxLxH * slots + start)


def _by_mask(
    queries: Queries, keys: Keys, own: Array, ids: Array, key_ids: Array, limit: Limit, scoring: Any
) -> tuple[Attended, Array]:
    """For one token, sorting the cache would cost more than reading it."""
    slots_S = jnp.arange(key_ids.shape[2])
    members_NxS = (ids[..., None, None] == key_ids[:, :, None]).any(-1)
    members_NxS &= queries.sees(slots_S) & (ids >= 0)[..., None]
    so_far_N = (members_NxS & (slots_S <= own[..., None])).sum(-1)
    start, stop, sees_first = limit.ranks(members_NxS.sum(-1), so_far_N)
    if limit.capacity:
        counts_NxS = members_NxS.cumsum(-1)
        members_NxS &= (start[..., None] < counts_NxS) & (counts_NxS <= stop[..., None])
    return masked_attention(queries, keys, members_NxS, scoring), sees_first


def _by_sorting(
    size: int,
    queries: Queries,
    keys: Keys,
    own: Array,
    ids: Array,
    key_ids: Array,
    limit: Limit,
    scoring: Scoring,
) -> tuple[Attended, Array]:
    rows, slots = ids.shape[2], key_ids.shape[2]
    if (size + 1) * max(rows, slots) >= 2**31:
        raise UserError(
            f"{size:,} groups of {slots:,} keys are too many to sort. Use fewer groups."
        )

    def sort(ids_BxGxSxM: Array) -> Array:
        """Codes that hold a group and an index. Those with no group come last."""
        count = ids_BxGxSxM.shape[2]
        codes = jnp.where(ids_BxGxSxM < 0, size, ids_BxGxSxM) * count + jnp.arange(count)[:, None]
        return jnp.sort(codes.reshape(*codes.shape[:2], -1), stable=False)

    codes = sort(key_ids)
    search = jnp.vectorize(jnp.searchsorted, signature="(s),(n)->(n)")
    first, last, here = (search(codes, ids * slots + a) for a in (*queries[1:3], own + 1))
    start, stop, sees_first = limit.ranks(last - first, here - first)
    order = sort(ids[..., None]) % rows
    queries = _take(queries._replace(start=first + start, stop=first + stop), order)
    attended = tiled_attention(queries, _take(keys, codes % slots), scoring)
    back = jnp.put_along_axis(order, order, jnp.arange(rows), -1, inplace=False)
    return _take(attended, back), sees_first


def _take(arrays: Any, index_BxGxN: Array) -> Any:
    rows = jax.vmap(jax.vmap(lambda a, index: a.at[index].get(mode="clip")))
    return jax.tree.map(lambda a: rows(a, index_BxGxN), arrays)
