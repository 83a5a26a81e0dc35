"""The packed formats, and their products on the native kernel and in plain JAX."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_transformer.core.weights import FORMATS, PACKED, Weight
from moe_transformer.kernels.linear import project

pack = {name: jax.jit(FORMATS[name].pack) for name in PACKED.values()}
unpack = {name: jax.jit(FORMATS[name].unpack) for name in PACKED.values()}


def awkward(seed, inputs=64, outputs=48):
    """With a group of zeros, one of a single sign, a constant one, and an outlier."""
    rng = np.random.default_rng(seed)
    w = rng.normal(size=(inputs, outputs)) * 10.0 ** rng.integers(-20, 20, outputs)
    w[:32, 0], w[:32, 1], w[:32, 2] = 0, abs(w[:32, 1]), w[0, 2]
    w[5, 3] *= 1e4
    return w.astype(np.float32)


@pytest.mark.parametrize(("name", "steps"), [("int8", 250), ("int4", 15), ("mxfp4", 4)])
@settings(max_examples=10)
@given(seed=st.integers(0, 99))
def test_a_group_is_rounded_no_worse_than_to_an_even_grid(name, steps, seed):
    w = awkward(seed)
    stored = pack[name](w)
    assert stored.shape == (3, 2, FORMATS[name].block_bytes) and stored.dtype == np.uint8
    errors = (np.float64(unpack[name](stored)) - w).reshape(2, 32, 48)
    half_step = abs(w.reshape(2, 32, 48)).max(1) / steps
    assert ((errors**2).mean(1) ** 0.5 <= half_step).all()


def test_the_search_beats_the_grid_from_the_least_to_the_largest_weight():
    w = np.random.default_rng(0).normal(size=(32, 512)).astype(np.float32)
    low, step = w.min(0), np.ptp(w, axis=0) / 15
    plain = np.round((w - low) / step) * step + low
    assert np.mean((unpack["int4"](pack["int4"](w)) - w) ** 2) < 0.9 * np.mean((plain - w) ** 2)


def test_numbers_that_were_mxfp4_stay_exact():
    rng = np.random.default_rng(0)
    codes = rng.integers(16, size=(32, 48), dtype=np.uint8) & rng.integers(
        16, size=48, dtype=np.uint8
    )
    w = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * np.float32(2) ** rng.integers(
        -60, 60, 48
    )
    np.testing.assert_array_equal(unpack["mxfp4"](pack["mxfp4"](np.float32(w))), w)


@pytest.mark.parametrize("name", PACKED.values())
def test_a_row_gives_the_same_bits_among_any_others_and_keeps_its_nan_to_itself(name):
    rng = np.random.default_rng(0)
    weight = Weight(pack[name](rng.normal(size=(96, 80)).astype(np.float32)), format=name)
    x = rng.normal(size=(15, 96)).astype(np.float32)
    x[3, :32], x[4, 70], x[5, 7] = 0, np.nan, 1e6
    times = jax.jit(project)
    together = np.asarray(times(x, weight))
    for rows in (1, 2, 7):
        np.testing.assert_array_equal(times(x[:rows], weight), together[:rows])
    assert np.isnan(together[4]).all() and np.isfinite(np.delete(together, 4, 0)).all()
    exact = x @ np.asarray(weight.base())
    errors = np.linalg.norm(together - exact, axis=1) / np.linalg.norm(exact, axis=1)
    assert np.nanmax(errors) < 0.01


def test_a_packed_table_gives_its_rows_and_its_logits():
    table = np.random.default_rng(0).normal(size=(48, 64)).astype(np.float32)
    weight, ids = Weight(pack["int8"](table.T), None, "int8", True), jnp.array([[47, 0], [17, 17]])
    np.testing.assert_array_equal(weight.rows(ids), weight.base()[ids])
    np.testing.assert_allclose(weight.base(), table, atol=0.02)
    np.testing.assert_allclose(project(table, weight, transposed=True), table @ table.T, atol=0.5)
