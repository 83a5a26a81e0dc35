"""Cuts each expert's assignments into tiles whose sizes are known at compile time.

An assignment is one (token, choice) pair, numbered t * K + k. There are N = T * K of them.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

Carry = TypeVar("Carry")


class Tile(NamedTuple):
    expert: Array
    start: Array  # Its first row in a buffer of `padded_rows` rows. Tiles never overlap there.
    assignments_R: Array  # N, which is out of range, in the rows that are padding.


class Groups(NamedTuple):
    order_N: Array  # Assignments sorted by expert. Those without an expert come last.
    counts_E: Array


def group_by_expert(ids_TxK: Array, num_experts: int) -> Groups:
    ids_N = ids_TxK.ravel()
    ids_N = jnp.where(ids_N < 0, num_experts, jnp.minimum(ids_N, num_experts))
    counts_E = jnp.zeros(num_experts, jnp.int32).at[ids_N].add(1, mode="drop")
    n = ids_N.size
    if (num_experts + 1) * n < 2**31:  # XLA sorts one array much faster than a key and a value.
        return Groups(lax.sort(ids_N * n + lax.iota(jnp.int32, n), is_stable=False) % n, counts_E)
    return Groups(jnp.argsort(ids_N).astype(jnp.int32), counts_E)


def tile_sizes(assignments: int, num_experts: int) -> tuple[int, ...]:
    mean = assignments / num_experts
    top = 1
    while top < min(mean, 512):
        top *= 2
    return tuple(s for s in (top, top // 2, top // 4, top // 8) if s >= 16 or s == top)


def padded_rows(assignments: int, num_experts: int, sizes: tuple[int, ...]) -> int:
    return max(sizes[0], assignments + min(num_experts, assignments) * (sizes[-1] - 1))


def fold_tiles(
    step: Callable[[Tile, Carry], Carry], carry: Carry, groups: Groups, sizes: tuple[int, ...]
) -> Carry:
    """Runs `step` on every tile: one loop for each size, as long as the routing needs."""
    order_N, counts_E = groups
    ends_E = jnp.cumsum(counts_E)
    padded_E = -(-counts_E // sizes[-1]) * sizes[-1]
    starts_E = jnp.cumsum(padded_E) - padded_E

    def loop(rows: int, done_E: Array, tiles_E: Array, carry: Carry) -> Carry:
        last_E = jnp.cumsum(tiles_E)

        def body(i: Array, carry: Carry) -> Carry:
            e = jnp.sum(last_E <= i)
            offset = done_E[e] + (i - last_E[e] + tiles_E[e]) * rows
            sorted_R = ends_E[e] - counts_E[e] + offset + jnp.arange(rows)
            assignments_R = jnp.where(sorted_R < ends_E[e], order_N[sorted_R], order_N.size)
            return step(Tile(e, starts_E[e] + offset, assignments_R), carry)

        return lax.fori_loop(0, last_E[-1], body, carry)

    done_E = jnp.zeros_like(counts_E)
    for rows in sizes:
        tiles_E = (padded_E - done_E) // rows
        carry = loop(rows, done_E, tiles_E, carry)
        done_E += tiles_E * rows
    return carry
