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
MIN_SPLIT_ROWS = 32  # Below this a tile's time goes to reading weights, so padding is free.
MAX_TILES = 8
STEP_MULTIPLIES = 2**25  # A matmul of this size repays waking the other cores.


class StepShape(NamedTuple):
    tiles: int
    rows: int
    # An expert's last rows get a tile of this shape if they are more than `leave`.
    leave: int = 0


class Groups(NamedTuple):
    order_N: Array  # Assignments sorted by expert. Those without an expert come last.
    counts_E: Array


class Step(NamedTuple):
    experts_B: Array  # E, which is out of range, for a tile that is all padding.
    assignments_BxR: Array  # N, which is out of range, in the rows that are padding.
    start: Array  # The rows of all earlier steps, padding included.


def group_by_expert(ids_TxK: Array, num_experts: int) -> Groups:
    n = ids_TxK.size
    ids_N = jnp.where(ids_TxK < 0, num_experts, jnp.minimum(ids_TxK, num_experts)).ravel()
    counts_E = jnp.zeros(num_experts, jnp.int32).at[ids_N].add(1, mode="drop")
    if (num_experts + 1) * n < 2**31:  # XLA sorts one array much faster than a key and a value.
        return Groups(lax.sort(ids_N * n + lax.iota(jnp.int32, n), is_stable=False) % n, counts_E)
    return Groups(jnp.argsort(ids_N).astype(jnp.int32), counts_E)


def plan_steps(assignments: int, num_experts: int, matrix_size: int) -> list[StepShape]:
    """Large tiles that fit an evenly loaded expert, then small ones for what they leave."""

    def shape(rows: int, leave: int = 0) -> StepShape:
        wanted = 2 * math.ceil(STEP_MULTIPLIES / (2 * rows * matrix_size))
        return StepShape(max(1, min(wanted, MAX_TILES, assignments // rows)), rows, leave)

    mean = assignments / num_experts
    if mean < 1:
        return [shape(1)]
    usual = mean + math.sqrt(mean)  # Even routing still scatters, by about this much.
    rows = _round_up(usual / math.ceil(mean / MAX_ROWS), 8 if mean >= 8 else 2)
    if rows < MIN_SPLIT_ROWS:
        return [shape(rows)]
    small = _round_up(rows / 4, 8)
    return [shape(rows, leave=2 * small), shape(small)]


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
        tiles_E = jnp.diff(bounds_E, prepend=0)
        origins_E = firsts_E - (bounds_E - tiles_E) * shape.rows

        def body(i: Array, carry: Carry) -> Carry:
            tiles_B = i * shape.tiles + lax.iota(jnp.int32, shape.tiles)
            experts_B = jnp.searchsorted(bounds_E, tiles_B, side="right", method="compare_all")
            firsts_B = origins_E[experts_B] + tiles_B * shape.rows
            sorted_BxR = firsts_B[:, None] + lax.iota(jnp.int32, shape.rows)
            ends_B = jnp.where(tiles_B < bounds_E[-1], ends_E[experts_B], 0)
            rows_BxR = jnp.where(sorted_BxR < ends_B[:, None], order_N[sorted_BxR], order_N.size)
            return run(Step(experts_B, rows_BxR, start + i * rows_BxR.size), carry)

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


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
