import jax.numpy as jnp
from flax import nnx

from moe_transformer.layers.norms import NormConfig, Process
from tests.reference.vectors import cases, close, holding, layer, whole


@cases("timing_1d")
def test_timing(case):
    x = jnp.zeros((1, case["length"], case["channels"]))
    close(layer("timing", case["channels"], {}, {})(x, whole(x))[0][0], case["y"])


@cases("prepostprocess")
def test_processing_sequences(case):
    x, norm = jnp.asarray(case["x"]), NormConfig(kind="layer", epsilon=case["epsilon"])
    for steps in ("n", "da", "dan"):
        weights = {"norm/scale": case["scale"], "norm/bias": case["bias"]} if "n" in steps else {}
        process = holding(Process(steps, norm, 0.5, x.shape[-1], nnx.Rngs(0)), weights)
        close(process(x, case["previous"], whole(x)), case[f"y_{steps}"])
