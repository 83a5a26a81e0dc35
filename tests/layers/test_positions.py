import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_transformer import Experiment
from moe_transformer.layers.attention.rope import RoPE
from moe_transformer.layers.attention.settings import AttentionConfig
from moe_transformer.layers.positions import Timing, TimingND
from tests.reference.vectors import whole


def test_rotary_is_a_product_with_a_complex_phase():
    x = np.random.default_rng(0).normal(size=(1, 5, 2, 8)).astype(np.float32)
    phases = np.exp(1j * np.arange(5)[:, None, None] / 100 ** (np.arange(4) / 4))
    z = (x[..., :4] + 1j * x[..., 4:]) * phases
    expected = np.concatenate([z.real, z.imag], -1)
    np.testing.assert_allclose(
        RoPE(AttentionConfig(rotary_base=100), x.shape[-1])(x, jnp.arange(5)[None]),
        expected,
        atol=1e-5,
    )


def test_timing_with_one_wavelength_is_finite():
    x = jnp.zeros((1, 2, 2))
    y = Timing(Experiment(), 2, nnx.Rngs(0))(x, whole(x))[0]
    np.testing.assert_allclose(y[0], [[0, 1], [np.sin(1), np.cos(1)]], atol=1e-6)


def test_timing_nd_of_text_is_timing():
    x = jnp.zeros((1, 5, 7))
    line, grid = (kind(Experiment(), 7, nnx.Rngs(0))(x, whole(x))[0] for kind in (Timing, TimingND))
    np.testing.assert_array_equal(grid, line)
