"""Attention in which each query sees one run of consecutive keys."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core import sharding
from moe_transformer.core.weights import Slice, sliced
from moe_transformer.kernels.attention.native import native_attention, takes_heads
from moe_transformer.kernels.attention.softmax import (
    Attended,
    Keys,
    Queries,
    Scoring,
    masked_attention,
)
from moe_transformer.kernels.attention.tiles import tiled_attention


class Span(NamedTuple):
    """[B, L] each: a query sees the key slots from `start` to before `stop`."""

    start: Array
    stop: Array
    own: Array
    """The slot of the query's own token."""
    halo: tuple[int, int] | None = None
    """If each query is in the slot of its index: the most that any sees behind it, and ahead."""

    def near(self, behind: Array | int, ahead: Array | int) -> "Span":
        """The part that is at most this many slots from the query's own."""
        start = self.own - jnp.minimum(self.own - self.start, behind)
        return Span(start, self.own + 1 + jnp.minimum(self.stop - 1 - self.own, ahead), self.own)


def span_attention(
    q_BxLxHxC: Array,
    k_BxSxGxC: Array,
    v_BxSxGxC: Array,
    span: Span,
    scoring: Scoring,
    key: Array | None = None,
    *,
    dense: bool = False,
) -> Attended:
    """[B, L, H, ...] in float32. Work follows the spans' lengths, unless `dense`."""
    queries, keys = to_streams(q_BxLxHxC, k_BxSxGxC, v_BxSxGxC, span, scoring, key)
    length, slots = q_BxLxHxC.shape[1], k_BxSxGxC.shape[1]
    if dense or length == 1 or slots <= scoring.tile:
        attended = masked_attention(queries, keys, queries.sees(jnp.arange(slots)), scoring)
    else:
        attended = tiled_attention(queries, keys, scoring, span.halo)
    return from_streams(attended, length)


def fastest_span_attention(
    q: Array,
    k: Array | Slice,
    v: Array | Slice,
    span: Span,
    scoring: Scoring,
    key: Array | None,
    *,
    dense: bool,
) -> Attended:
    """`span_attention`, on the native kernel where that can run."""

    def plain(q: Array, k: Array, v: Array, start: Array, stop: Array) -> list[Array]:
        return list(span_attention(q, k, v, Span(start, stop, start), scoring, dense=dense))

    # The kernel takes whole rows, so on the context axis each device would do all the work.
    is_sharded = sharding.shards("length", jax.sharding.get_abstract_mesh()) > 1
    if scoring.dropout or scoring.softcap or is_sharded or not takes_heads(q, sliced(k), sliced(v)):
        return span_attention(q, sliced(k), sliced(v), span, scoring, key, dense=dense)
    return Attended(*native_attention(plain, q, k, v, span.start, span.stop))


def to_streams(
    q: Array, k: Array, v: Array, span: Span, scoring: Scoring, key: Array | None
) -> tuple[Queries, Keys]:
    heads, kv_heads = q.shape[2], k.shape[2]
    start, stop = (fold(a[..., None].repeat(heads, -1), kv_heads) for a in span[:2])
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    seeds = None, None
    if scoring.dropout:
        assert key is not None, "dropout needs a random key"
        first, second = jax.random.split(key)
        seeds = jax.random.bits(first, start.shape), jax.random.bits(second, k.shape[:3])  # type: ignore
    return Queries(fold(q, kv_heads), start, stop, seeds[0]), Keys(k, v, seeds[1])


def fold(a_BxLxH: Array, kv_heads: int) -> Array:
    """To [B, G, N], with a token's query heads side by side."""
    batch, length, _, *rest = a_BxLxH.shape
    a = a_BxLxH.reshape(batch, length, kv_heads, -1, *rest).swapaxes(1, 2)
    return a.reshape(batch, kv_heads, -1, *rest)


def from_streams(attended: Attended, length: int) -> Attended:
    def unfold(a_BxGxN: Array) -> Array:
        batch, kv_heads, _, *rest = a_BxGxN.shape
        a = a_BxGxN.reshape(batch, kv_heads, length, -1, *rest).swapaxes(1, 2)
        return a.reshape(batch, length, -1, *rest)

    return jax.tree.map(unfold, attended)
