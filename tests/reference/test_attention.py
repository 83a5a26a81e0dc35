"""Tiles of 4 make every sparse kind cross several of them."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_transformer import Experiment, register
from moe_transformer.layers.attention.grouped import Grouped
from tests.reference.vectors import cases, check_output_and_gradient, close, holding, whole

COMMON = {"attention.rotary": False, "attention.tile": 4}


def attention(kind, case, settings, weights=None, *, scaled=True):
    """An original that leaves its logits unscaled has the scale folded into w_q."""
    heads = case["num_heads"]
    key_size, value_size = (case[name].shape[-1] // heads for name in ("w_k", "w_v"))
    sizes = {"num_heads": heads, "key_size": key_size, "value_size": value_size}
    config = Experiment(COMMON | {"attention": sizes} | settings)
    stored = {name: case[name] for name in ("w_q", "w_k", "w_v", "w_o")}
    stored["w_q"] = stored["w_q"] * (1 if scaled else key_size**0.5)
    kind = register.layer[kind] if isinstance(kind, str) else kind
    return holding(kind(config, case["x"].shape[-1], nnx.Rngs(0)), stored | (weights or {}))


def check(layer, case, **fields):
    valid = case.get("valid", np.ones(case["x"].shape[:2], bool))[..., None]
    check_output_and_gradient(
        lambda x: jnp.where(valid, layer(x, whole(x, **fields))[0], case["y"]), case
    )


def bare(kind, case, settings):
    """A layer for a case that stores its heads, as [batch, head, position..., depth]."""
    sizes = {"num_heads": case["q"].shape[1], "key_size": case["q"].shape[-1]}
    return register.layer[kind](
        Experiment(COMMON | {"attention": sizes} | settings), 2, nnx.Rngs(0)
    )


def check_heads(layer, case, order=slice(None), **fields):
    def ours(a):
        return jnp.asarray(a).reshape(*a.shape[:2], -1, a.shape[-1])[:, :, order].swapaxes(1, 2)

    valid = ours(case.get("valid", np.ones(case["y"].shape[:-1], bool))[..., None])

    def attend(q, k, v):
        y = layer.attend(q * q.shape[-1] ** 0.5, k, v, whole(q, **fields), None)[0].values
        return jnp.where(valid, y, ours(case["y"]))

    y, pull_back = jax.vjp(jax.jit(attend), *(ours(case[name]) for name in "qkv"))
    close(y, ours(case["y"]))
    for name, gradient in zip("qkv", pull_back(ours(case["cotangent"])), strict=True):
        close(gradient, ours(case[f"grad_{name}"]))


@cases("attention_causal")
def test_global(case):
    for mode in ("dense", "blockwise"):
        check(attention("global", case, {"attention.mode": mode}), case)


@cases("attention_cross")
def test_cross(case):
    layer = attention("cross", case, {"attention.mode": "blockwise"})
    segments = (np.arange(case["memory"].shape[1]) < case["memory_lengths"][:, None]).astype(int)

    def run(x, memory):
        return layer(x, whole(x, memory=memory, memory_segments=segments))[0]

    check_output_and_gradient(lambda x: run(x, case["memory"]), case)
    check_output_and_gradient(lambda m: run(jnp.asarray(case["x"]), m), case, wrt="memory")


@cases("attention_band")
def test_band(case):
    settings = {"local": {"window": case["left"] + 1, "flange": case["right"]}}
    for kind in ("local", "pseudolocal"):
        check(attention(kind, case, settings), case, causal=False)


@cases("local1d_*masked")
def test_local_blocks(case):
    settings = {"band": "block", "window": case["block_length"], "flange": case.get("flange")}
    check(attention("local", case, {"local": settings}), case, causal="flange" not in case)


@cases("local1d_sliding")
def test_sliding_window(case):
    check(attention("local", case, {"local.window": case["window"]}, scaled=False), case)


@cases("local2d_masked")
def test_local_2d(case):
    names = {"block_height": "block_h", "block_width": "block_w"}
    names |= {"flange_height": "flange_h", "flange_width": "flange_w"}
    layer = bare("local_2d", case, {"local_2d": {ours: case[its] for ours, its in names.items()}})
    shape = case["q"].shape[2:4]
    rows, columns = np.indices(shape).reshape(2, -1)
    order = np.lexsort((columns, rows, columns // case["block_w"], rows // case["block_h"]))
    check_heads(layer, case, order, image_shape=shape)


@cases("compressed_*")
def test_compressed(case):
    weights = {k.replace("_", "/", 1): v for k, v in case.items() if k.startswith("reduce_")}
    reduction = "conv" if "reduce_w" in case else "attention" if weights else "mean"
    if reduction == "conv":
        weights["reduce/w"] = np.concatenate(case["reduce_w"])
    settings = {"factor": case["factor"], "reduction": reduction}
    settings["activation"] = "silu" if case.get("silu") else None
    layer = attention("compressed", case, {"compressed": settings}, weights, scaled=bool(weights))
    check(layer, case, causal=case.get("causal", True))


def hashing(case, heads, settings):
    layer = bare(
        "lsh", heads, {"lsh": {"num_buckets": 2 ** case["hash_vectors"].shape[1]} | settings}
    )
    layer.hash_vectors[...] = jnp.asarray(case["hash_vectors"])[None]
    return layer


@cases("lsh_buckets")
def test_buckets(case):
    layer = hashing(case, {"q": case["x"][None, None]}, {})
    np.testing.assert_array_equal(layer.buckets(case["x"])[:, 0], case["bucket"])


@cases("lsh_*[ld]")
def test_lsh(case):
    limits = {}
    if "capacity_k" in case:
        limits = {"capacity": case["capacity_k"], "query_capacity": case["capacity_q"]}
        limits["keep"] = "earliest"
    layer = hashing(case, case, limits)
    for name in "qk":
        np.testing.assert_array_equal(layer.buckets(case[name])[..., 0], case[f"bucket_{name}"])
    check_heads(layer, case, causal=case["causal"])


@cases("expert_attention")
def test_expert_attention(case):
    settings = {"router": "noisy_top_k", "num_experts": len(case["w_q"]), "k": case["k"]}
    settings["losses"] = {"importance": case["loss_coef"], "load": case["loss_coef"]}
    weights = {"router/w_logits": case["w_gate"], "router/w_noise": 0 * case["w_gate"]}
    layer = attention("expert_attention", case, {"expert_attention": settings}, weights)
    check(layer, case, causal=case["causal"])
    losses = nnx.jit(lambda layer, x: layer(x, whole(x))[2].losses)(layer, case["x"])
    close(sum(losses.values()) / case["loss_coef"], case["loss"] / case["loss_coef"])


class CountsEmptySlots(Grouped):
    """The stored loss has a defect: each empty query slot gives key 0 all of its attention."""

    def _received(self, q, k, groups, context):
        asked = (groups[0] == jnp.arange(self.num_groups)).sum(1)
        empty = jnp.maximum(self.query_capacity - asked, 0).sum(-1)
        return super()._received(q, k, groups, context).at[:, 0].add(empty)


@cases("grouped_attention")
def test_grouped(case):
    length, groups = case["x"].shape[1], case["b_group_q"].shape[1]

    def capacity(density):
        target = density * length / groups
        return min(
            length, int(target * case["multiplicative_overhead"] + case["additive_overhead"])
        )

    density = case["memory_target_density"]
    settings = {"num_groups": groups, "density": density, "keep": "earliest"}
    settings |= {"capacity": capacity(density), "query_capacity": capacity(1)}
    weights = {k: a.reshape(*a.shape[:-2], -1) for k, a in case.items() if "_group_" in k}
    layer = attention(CountsEmptySlots, case, {"grouped": settings}, weights)
    check(layer, case, causal=case["causal"])
    losses = nnx.jit(lambda layer, x: layer(x, whole(x))[2].losses)(layer, case["x"])
    close(1000 * losses["groups"], 1000 * case["loss"])
