import jax.numpy as jnp
from flax import nnx

from moe_transformer.layers.norms import NormConfig, Process
from tests.reference.vectors import cases, check_output_and_gradient, close, holding, layer, whole


@cases("attention_causal")
def test_global_attention(case):
    heads = case["num_heads"]
    settings = {
        "num_heads": heads,
        "key_size": case["w_k"].shape[1] // heads,
        "value_size": case["w_v"].shape[1] // heads,
        "rotary": False,
    }
    weights = {name: case[name] for name in ("w_q", "w_k", "w_v", "w_o")}
    attention = layer("global", case["x"].shape[-1], {"attention": settings}, weights)
    check_output_and_gradient(lambda x: attention(x, whole(x))[0], case)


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
