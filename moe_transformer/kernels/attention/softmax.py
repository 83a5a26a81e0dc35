"""The arithmetic of attention, for one block of queries against one block of keys."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.kernels.hashing import mix

HIDDEN = -1e30
"""The logit of a key that is not seen."""
FLOOR = HIDDEN / 2
"""The log-sum-exp of a query that sees nothing. Under it a hidden key's weight is still 0."""


class Scoring(NamedTuple):
    tile: int = 128
    softcap: float | None = None
    dropout: float = 0.0


class Queries(NamedTuple):
    """Each array starts [..., N]. A query may see the keys from `start` to before `stop`."""

    vectors: Array
    start: Array
    stop: Array
    seeds: Array | None

    def sees(self, slots_S: Array) -> Array:
        slots = slots_S[..., None, :]
        return (self.start[..., None] <= slots) & (slots < self.stop[..., None])


class Keys(NamedTuple):
    """Each array starts [..., S]."""

    vectors: Array
    values: Array
    seeds: Array | None


class Attended(NamedTuple):
    values: Array
    """[..., C]: the weighted mean of the values that a query sees, or 0 if it sees none."""
    log_total: Array
    """[...] float32: the log-sum-exp of its logits, by which results over other keys can join."""


def logits(queries: Queries, keys: Keys, visible_NxS: Array, scoring: Scoring) -> Array:
    q, k = queries.vectors, keys.vectors
    z_NxS = jnp.einsum("...nc,...sc->...ns", q, k, preferred_element_type=jnp.float32)
    z_NxS *= q.shape[-1] ** -0.5
    if scoring.softcap:
        z_NxS = scoring.softcap * jnp.tanh(z_NxS / scoring.softcap)
    return jnp.where(visible_NxS, z_NxS, HIDDEN)


def weigh(weights_NxS: Array, queries: Queries, keys: Keys, scoring: Scoring) -> Array:
    """The float32 sum of the values under these weights, less those that drop out."""
    if queries.seeds is not None and keys.seeds is not None:
        # A pair's draw follows from its two seeds, however the pairs are sorted, tiled or sharded.
        draws_NxS = mix(queries.seeds[..., None] + keys.seeds[..., None, :])
        kept_NxS = draws_NxS >= jnp.uint32(int(scoring.dropout * 2**32))
        weights_NxS = jnp.where(kept_NxS, weights_NxS / (1 - scoring.dropout), 0)
    v = keys.values
    return jnp.matmul(weights_NxS.astype(v.dtype), v, preferred_element_type=jnp.float32)


def masked_attention(
    queries: Queries, keys: Keys, visible_NxS: Array, scoring: Scoring
) -> Attended:
    """Scores every pair at once, which suits one query or one tile."""
    z_NxS = logits(queries, keys, visible_NxS, scoring)
    top_N = jax.lax.stop_gradient(z_NxS.max(-1, initial=FLOOR))
    weights_NxS = jnp.exp(z_NxS - top_N[..., None])
    return normalized(weigh(weights_NxS, queries, keys, scoring), weights_NxS.sum(-1), top_N)


Running = tuple[Array, Array, Array]
"""Of an online softmax: the weighted sum of the values so far, their weight, and the top logit."""


def nothing_seen(queries: Queries, keys: Keys) -> Running:
    zeros_N = jnp.zeros(queries.start.shape, jnp.float32)
    return jnp.zeros((*zeros_N.shape, keys.values.shape[-1]), jnp.float32), zeros_N, zeros_N + FLOOR


def absorb(
    running: Running, queries: Queries, block: Keys, visible_NxS: Array, scoring: Scoring
) -> Running:
    sums_NxC, total_N, old_top_N = running
    z_NxS = logits(queries, block, visible_NxS, scoring)
    top_N = jnp.maximum(old_top_N, z_NxS.max(-1))
    weights_NxS, fade_N = jnp.exp(z_NxS - top_N[..., None]), jnp.exp(old_top_N - top_N)
    sums_NxC = fade_N[..., None] * sums_NxC + weigh(weights_NxS, queries, block, scoring)
    return sums_NxC, fade_N * total_N + weights_NxS.sum(-1), top_N


def for_pull_back(attended: Attended, cotangents: Attended) -> tuple[Array, Array, Array]:
    """The log-sum-exps, and the cotangents of each query's weighted sum and its total weight."""
    d_total_N = cotangents.log_total - (cotangents.values * attended.values).sum(-1)
    return attended.log_total, cotangents.values, d_total_N


def pull_back(
    outputs: tuple[Array, ...], queries: Queries, block: Keys, visible_NxS: Array, scoring: Scoring
) -> tuple[Array, ...]:
    """One block's part of the gradients of the queries, keys and values, given `for_pull_back`."""
    log_total_N, *cotangents = outputs

    def share(q: Array, k: Array, v: Array) -> list[Array]:
        pair = queries._replace(vectors=q), Keys(k, v, block.seeds)
        weights_NxS = jnp.exp(logits(*pair, visible_NxS, scoring) - log_total_N[..., None])
        return [weigh(weights_NxS, *pair, scoring), weights_NxS.sum(-1)]

    return jax.vjp(share, queries.vectors, *block[:2])[1](cotangents)


def as_cotangents(queries: Queries, keys: Keys, dq: Array, dk: Array, dv: Array) -> tuple[Any, Any]:
    nothing: Any = None
    d_keys = Keys(dk.astype(keys.vectors.dtype), dv.astype(keys.values.dtype), None)
    return Queries(dq.astype(queries.vectors.dtype), nothing, nothing, None), d_keys


def normalized(sums_NxC: Array, total_N: Array, top_N: Array) -> Attended:
    total_N = jnp.where(total_N > 0, total_N, 1)
    return Attended(sums_NxC / total_N[..., None], top_N + jnp.log(total_N))


def merge(a: Attended, b: Attended) -> Attended:
    """One softmax over the keys of both."""
    share = jax.nn.sigmoid(b.log_total - a.log_total)[..., None]
    values = a.values + share * (b.values - a.values)
    return Attended(values, jnp.logaddexp(a.log_total, b.log_total))
