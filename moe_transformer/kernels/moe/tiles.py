"""Cuts each expert's assignments into tiles whose shapes are known at compile time.

An assignment is one (token, choice) pair, numbered t * K + k. There are N = T * K of them.
A tile holds up to R assignments of one expert, and a step of the loop takes B tiles.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

Carry = TypeVar("Carry")

MAX_ROWS = 512  # Matmuls gain little from more, and a tile's arrays should stay in the cache.
MAX_SMALL_ROWS = 96
OVERHEAD_ROWS = 32  # Copying a tile's weights takes about as long as multiplying this many rows.
MAX_TILES = 8
STEP_MULTIPLIES = 2**25  # A batched matmul of this size repays waking the other cores.
STEP_WEIGHTS = 2**20  # The copies of a step's weights should stay in the cache too.


class StepShape(NamedTuple):
    tiles: int
    rows: int
    leave: int = 0  # A remainder of at most this many rows is left to the next, smaller shape.


class Groups(NamedTuple):
    order_N: Array  # Assignments sorted by expert. Those without an expert come last.
    counts_E: Array


class Step(NamedTuple):
    experts_B: Array  # E, which is out of range, for a tile that is all padding.
    assignments_BxR: Array  # N, which is out of range, in the rows that are padding.
    sources_BxR: Array  # The same, but padding repeats the expert's last assignment.
    start: Array  # The rows of all earlier steps, padding included.


def group_by_expert(ids_TxK: Array, num_experts: int) -> Groups:
    n = ids_TxK.size
    ids_N = jnp.where(ids_TxK < 0, num_experts, jnp.minimum(ids_TxK, num_experts)).ravel()
    if (num_experts + 1) * n < 2**31:  # XLA sorts one array much faster than a key and a value.
        keys_N = lax.sort(ids_N * n + lax.iota(jnp.int32, n), is_stable=False)
        sorted_N, order_N = keys_N // n, keys_N % n
    else:
        sorted_N, order_N = lax.sort_key_val(ids_N, lax.iota(jnp.int32, n))
    return Groups(order_N, jnp.diff(jnp.searchsorted(sorted_N, jnp.arange(num_experts + 1))))


def plan_steps(assignments: int, num_experts: int, matrix_size: int) -> list[StepShape]:
    """Large tiles that fit an evenly loaded expert, then small ones for what they leave."""
    mean = assignments / num_experts
    usual = mean + 1.5 * math.sqrt(mean)  # Even routing still scatters, by about the square root.
    multiple = 8 if mean > 8 else 2
    rows = 1 if mean <= 1 else round(usual / math.ceil(mean / MAX_ROWS) / multiple) * multiple

    wanted = max(2, 1.5 * STEP_MULTIPLIES / (rows * matrix_size))
    allowed = min(MAX_TILES, STEP_WEIGHTS / matrix_size, assignments / rows)
    tiles = 2 ** int(math.log2(max(1, min(wanted, allowed))))
    if rows <= OVERHEAD_ROWS:
        return [StepShape(tiles, rows)]
    small = min(8 * math.ceil(rows / 32), MAX_SMALL_ROWS)
    cheaper = (rows + OVERHEAD_ROWS) // (small + OVERHEAD_ROWS)  # Small tiles for a large's price.
    return [StepShape(tiles, rows, leave=cheaper * small), StepShape(tiles, small)]


def max_rows(assignments: int, num_experts: int, plan: list[StepShape]) -> int:
    """The most rows that all steps can hold together, for any routing."""
    padding = max(shape.rows - shape.leave - 1 for shape in plan)
    return assignments + min(num_experts, assignments) * padding + plan[-1].tiles * plan[-1].rows


def fold_steps(
    run: Callable[[Step, Carry], Carry], carry: Carry, groups: Groups, plan: list[StepShape]
) -> Carry:
    """Visits each assignment once, in one loop for each shape, as long as the routing needs."""
    order_N, counts_E = groups
    ends_E = jnp.cumsum(counts_E)

    def loop(
        shape: StepShape, firsts_E: Array, bounds_E: Array, start: Array, carry: Carry
    ) -> Carry:
        """Expert e starts at sorted position firsts_E[e], and its tiles end at bounds_E[e]."""
        tiles_E = jnp.diff(bounds_E, prepend=0)
        origins_E = firsts_E - (bounds_E - tiles_E) * shape.rows

        def body(i: Array, carry: Carry) -> Carry:
            tiles_B = i * shape.tiles + lax.iota(jnp.int32, shape.tiles)
            experts_B = jnp.searchsorted(bounds_E, tiles_B, side="right", method="compare_all")
            firsts_B = origins_E[experts_B] + tiles_B * shape.rows
            sorted_BxR = firsts_B[:, None] + lax.iota(jnp.int32, shape.rows)
            ends_Bx1 = jnp.where(tiles_B < bounds_E[-1], ends_E[experts_B], 0)[:, None]
            sources_BxR = order_N[jnp.minimum(sorted_BxR, ends_Bx1 - 1)]
            assignments_BxR = jnp.where(sorted_BxR < ends_Bx1, sources_BxR, order_N.size)
            step = Step(experts_B, assignments_BxR, sources_BxR, start + i * sources_BxR.size)
            return run(step, carry)

        return lax.fori_loop(0, -(-bounds_E[-1] // shape.tiles), body, carry)

    firsts_E, start = ends_E - counts_E, jnp.int32(0)
    for shape in plan:
        bounds_E = jnp.cumsum((ends_E - firsts_E + shape.rows - shape.leave - 1) // shape.rows)
        if shape is not plan[-1]:  # Small tiles waste less than a part-filled step of large ones.
            bounds_E = jnp.minimum(bounds_E, bounds_E[-1] // shape.tiles * shape.tiles)
        carry = loop(shape, firsts_E, bounds_E, start, carry)
        firsts_E = jnp.minimum(firsts_E + jnp.diff(bounds_E, prepend=0) * shape.rows, ends_E)
        start += bounds_E[-1] * shape.rows
    return carry
