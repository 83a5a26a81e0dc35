import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_transformer.layers.norms import NormConfig, Process
from tests.reference.vectors import cases, check_output_and_gradient, close, holding, layer, whole


@cases("timing_1d")
def test_timing(case):
    x = jnp.zeros((1, case["length"], case["channels"]))
    close(layer("timing", case["channels"], {}, {})(x, whole(x))[0][0], case["y"])


@cases("timing_nd")
def test_timing_on_a_grid(case):
    batch, *sides, width = case["x"].shape
    x = jnp.asarray(case["x"]).reshape(batch, -1, width)
    coordinates = np.indices(sides).reshape(1, len(sides), -1).mT.repeat(batch, 0)
    y = layer("timing_nd", width, {}, {})(x, whole(x, coordinates=coordinates))[0]
    close(y.reshape(case["y"].shape), case["y"])


@cases("sepconv_left")
def test_the_ffn_of_separable_convolutions(case):
    width, hidden = case["pointwise1"].shape
    kernels = {"first_kernel": len(case["depthwise1"]), "second_kernel": len(case["depthwise2"])}
    weights = {
        f"stages/{i}/{ours}": case[f"{theirs}{i + 1}"]
        for i in range(2)
        for ours, theirs in {"taps": "depthwise", "pointwise": "pointwise", "bias": "bias"}.items()
    }
    ffn = layer("sepconv_ffn", width, {"sepconv_ffn": {"hidden_size": hidden, **kernels}}, weights)
    check_output_and_gradient(lambda x: ffn(x, whole(x))[0], case)


@cases("prepostprocess")
def test_processing_sequences(case):
    x, norm = jnp.asarray(case["x"]), NormConfig(kind="layer", epsilon=case["epsilon"])
    for steps in ("n", "da", "dan"):
        weights = {"norm/scale": case["scale"], "norm/bias": case["bias"]} if "n" in steps else {}
        process = holding(Process(steps, norm, 0.5, x.shape[-1], nnx.Rngs(0)), weights)
        close(process(x, whole(x), lambda y: y + case["previous"]), case[f"y_{steps}"])
