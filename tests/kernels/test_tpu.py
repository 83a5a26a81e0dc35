"""The TPU kernel in the interpreter, which fills unwritten memory with NaN and looks for races."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu

from moe_transformer.kernels import expert_ffn
from moe_transformer.kernels.moe.tpu import plan, sweep
from tests.kernels.oracle import random_arrays, random_ids
from tests.kernels.test_experts import assert_close, both_passes, with_gradients

T, K, E = 21, 2, 3  # Tiles of 16 rows.


@pytest.fixture
def races(monkeypatch):
    """The interpreter's record of each kernel. By itself it keeps only the last one's."""
    records = []
    make = interpret_pallas_call.RaceDetectionState

    def record(*args, **kwargs):
        records.append(make(*args, **kwargs))
        return records[-1]

    monkeypatch.setattr(interpret_pallas_call, "RaceDetectionState", record)
    return records


@jax.jit
def simulate(ids, arrays):
    return with_gradients(partial(expert, ids), arrays)


def expert(ids, arrays):
    return expert_ffn(expert_ids=ids, **arrays, backend="tpu", interpret=True)


@pytest.fixture
def check(races):
    def check(ids, arrays, tolerance=2e-5):
        got = jax.block_until_ready(simulate(ids, arrays))
        want = both_passes(ids, arrays, "reference")
        assert jax.tree.map(jnp.result_type, got) == jax.tree.map(jnp.result_type, want)
        assert_close(got, want, tolerance)
        assert len(races) >= 2 and not any(record.races_found for record in races)

    return check


@pytest.mark.slow
def test_routings(check):
    arrays = random_arrays(T, K, E)
    distinct = np.tile(np.array([0, 2], np.int32), (T, 1))  # Expert 1 is empty.
    check(distinct, arrays)
    check(np.full((T, K), 1, np.int32), arrays)
    check(np.full((T, K), -1, np.int32), arrays)
    for seed in range(4):
        check(random_ids(T, K, E, seed), random_arrays(T, K, E, seed=seed))

    distinct[[0, 7, T - 1]] = -1
    arrays["x"][[0, 7, T - 1]] = arrays["gates"][distinct < 0] = np.nan
    check(distinct, arrays)


def test_one_token_and_plain_experts(check):
    check(np.array([[4, 1]], np.int32), random_arrays(1, K, 8, gated=False))


def test_bfloat16_rows_with_float32_weights(check):
    arrays = random_arrays(T, K, E, width=300)
    arrays["x"] = jnp.asarray(arrays["x"], jnp.bfloat16)
    check(random_ids(T, K, E), arrays, tolerance=3e-2)


@pytest.mark.slow
def test_two_cores_with_several_hidden_slices_each(check, monkeypatch):
    chip = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V5P, 2)
    monkeypatch.setattr(plan, "_chip", lambda: chip)
    monkeypatch.setattr(plan, "BEST_SLICE", 128)
    check(random_ids(18, 1, 2, seed=1), random_arrays(18, 1, 2, hidden=(500,)))


def test_a_call_without_gradients():
    ids, arrays = random_ids(T, K, E), random_arrays(T, K, E)
    assert_close(expert(ids, arrays), both_passes(ids, arrays, "reference")[0])


def test_a_misplaced_wait_would_be_noticed(races, monkeypatch):
    def load_too_soon(tile):
        tile._sums.start(tile._tokens)
        tile._sums.wait()

    monkeypatch.setattr(sweep.Tile, "load_sums", load_too_soon)
    try:
        jax.block_until_ready(expert(np.zeros((19, 1), np.int32), random_arrays(19, 1, 2)))
    except jax.errors.JaxRuntimeError as error:  # JAX 0.12 raises, where 0.10 only records.
        pltpu.reset_tpu_interpret_mode_state()
        assert "RACE DETECTED" in str(error)
    else:
        assert any(record.races_found for record in races)
