from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_transformer.kernels.moe.tiles import fold_steps, group_by_expert, max_rows, plan_steps
from tests.kernels.oracle import random_ids

MATRIX_SIZE = 256 * 256


@partial(jax.jit, static_argnums=1)
def walk(ids, experts):
    """The sum of (expert + 1) over each assignment's visits, the rows run, and any overlap."""

    def run(step, carry):
        seen, rows, overlap = carry
        seen = seen.at[step.assignments_BxR].add(step.experts_B[:, None] + 1, mode="drop")
        return seen, rows + step.assignments_BxR.size, overlap | (step.start != rows)

    plan = plan_steps(ids.size, experts, MATRIX_SIZE)
    carry = jnp.zeros(ids.size, jnp.int32), 0, False
    return fold_steps(run, carry, group_by_expert(ids, experts), plan)


@pytest.mark.parametrize(("tokens", "experts"), [(1, 8), (7, 3), (300, 4), (2500, 3), (999, 40)])
def test_each_assignment_is_visited_once_within_the_stated_rows(tokens, experts):
    bound = max_rows(2 * tokens, experts, plan_steps(2 * tokens, experts, MATRIX_SIZE))
    for seed in range(100):
        ids = random_ids(tokens, 2, experts, seed)
        ids = np.maximum(ids, 0) if seed % 2 else ids
        seen, rows, overlap = walk(ids, experts)
        np.testing.assert_array_equal(seen, ids.ravel() + 1)
        assert rows <= bound
        assert not overlap


@pytest.mark.parametrize("experts", [8, 32, 128, 512])
def test_work_follows_the_assignments_and_not_the_experts(experts):
    even = np.random.default_rng(0).integers(experts, size=(8192, 2), dtype=np.int32)
    for ids in (even, np.zeros_like(even), random_ids(8192, 2, experts)):
        assert walk(ids, experts)[1] < 1.35 * ids.size
    assert walk(np.full_like(even, -1), experts)[1] == 0


def test_one_token_runs_one_row_for_each_choice():
    assert walk(np.array([[3, 90]], np.int32), 128)[1] == 2


def test_grouping_is_right_when_a_packed_sort_key_would_overflow():
    experts = 2**20
    ids = np.random.default_rng(0).integers(experts, size=(2048, 2), dtype=np.int32)
    order = group_by_expert(jnp.asarray(ids), experts).order_N
    np.testing.assert_array_equal(order, np.argsort(ids.ravel(), kind="stable"))
