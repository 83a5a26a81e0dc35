import jax
import numpy as np
from flax import nnx

from moe_transformer import Experiment, register
from moe_transformer.parameters import arrays
from tests.reference.vectors import layer, whole


def test_grouped_heads_equal_full_heads_with_repeated_weights():
    grouped = register.layer["global"](Experiment({"attention.num_kv_heads": 2}), 16, nnx.Rngs(0))
    weights = arrays(grouped)
    for name in ("w_k", "w_v"):
        weights[name] = weights[name].reshape(16, 2, 4).repeat(2, axis=1).reshape(16, 16)
    x = jax.random.normal(jax.random.key(0), (2, 5, 16))
    expected = layer("global", 16, {}, weights)(x, whole(x))[0]
    np.testing.assert_allclose(grouped(x, whole(x))[0], expected, atol=1e-5)
