"""Shared, diet and registered experts, soft mixtures, and mixture-of-depths."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_transformer as moe
from moe_transformer.core.parameters import arrays
from moe_transformer.core.sharding import make_mesh
from moe_transformer.layers import Expert
from moe_transformer.models import Stack, abstract_model, model_size
from moe_transformer.optim.low_memory import scale_by_factored_moments, stochastic_round
from moe_transformer.training.trainer import Trainer
from tests.reference.vectors import close, whole
from tests.tiny import curve, tiny

X = np.asarray(jax.random.normal(jax.random.key(0), (2, 64, 16)))
BARE = {"model.preprocess": "none", "model.postprocess": "none", "moe.router": "top_k"}


def stack(layers, settings=None):
    config = tiny(BARE | {"model.dropout": 0} | (settings or {}))
    return Stack(config, 16, nnx.Rngs(0), layers, causal=False)


def output(module, context):
    return np.asarray(jax.jit(lambda module: module(jnp.asarray(X), context)[0])(module))


def glu(x, module, *index):
    w = {
        name: np.asarray(getattr(module, name)[...])[index] for name in ("w_gate", "w_in", "w_out")
    }
    gate = x @ w["w_gate"]
    return (gate / (1 + np.exp(-gate)) * (x @ w["w_in"])) @ w["w_out"]


def test_a_shared_expert_is_added_for_every_token():
    both, routed = stack("moe[shared_size=8]"), stack("moe")
    close(output(both, whole(X)) - output(routed, whole(X)), glu(X, both.moe_0.shared))


@moe.register.expert
class TanhExpert(Expert):
    def weights(self, width, matrix):
        return {"up": matrix(width, 8, "width", "hidden"), "down": matrix(8, width, "hidden", None)}

    def apply(self, x, linear, weights):
        return linear(jnp.tanh(linear(x, weights["up"])), weights["down"])


@pytest.mark.parametrize("mesh", ["data=1", "fsdp=2,expert=2,tensor=2"])
def test_a_registered_expert_type_runs_on_any_mesh(mesh):
    layer = stack("moe[expert=tanh_expert]").moe_0
    routing, w = layer.router(X, whole(X)), jax.device_get(arrays(layer))
    gates = (routing.chosen(whole(X).valid) * routing.gates[..., None]).sum(2)
    each = np.einsum("blef,efd->bled", np.tanh(np.einsum("bld,edf->blef", X, w["up"])), w["down"])
    with jax.set_mesh(make_mesh(mesh)):
        close(output(layer, whole(X)), np.einsum("ble,bled->bld", gates, each))


@moe.register.expert
class SharedDown(TanhExpert):
    def weights(self, width, matrix):
        return super().weights(width, matrix) | {
            "down": matrix(8, width, "hidden", None, shared=True)
        }


@pytest.mark.parametrize("mesh", ["data=1", "fsdp=2,expert=2,tensor=2"])
def test_latent_experts_may_share_a_matrix_on_any_mesh(mesh):
    layer = stack("moe[expert=shared_down,latent_size=6]").moe_0
    routing, w = layer.router(X, whole(X)), jax.device_get(arrays(layer))
    gates = (routing.chosen(whole(X).valid) * routing.gates[..., None]).sum(2)
    each = np.tanh(np.einsum("blr,erf->blef", X @ w["w_latent_in"], w["up"])) @ w["down"]
    with jax.set_mesh(make_mesh(mesh)):
        close(output(layer, whole(X)), np.einsum("ble,bler->blr", gates, each) @ w["w_latent_out"])


def test_the_flops_and_the_twin_of_latent_experts_follow():
    def flops(layers):
        return model_size(abstract_model(tiny({"model.layers": layers}), 11), 16)["flops_per_token"]

    router, projections, expert = 2 * 16 * 4, 2 * 16 * 6, 6 * 8 + 8 * 6
    shared = "moe[expert=shared_down,latent_size=6]"
    assert flops(f"{shared}*2") - flops(shared) == 2 * (router + projections + 2 * expert)
    wide = "moe[latent_size=6,hidden_sizes=512"
    assert flops(f"{wide},dense_twin=yes]") == pytest.approx(flops(f"{wide}]"), rel=0.01)


def test_soft_moe_takes_adapters():
    settings = {"model.layers": "soft_moe", "model.allow_noncausal": True}
    plain, adapted = (abstract_model(tiny(settings | {"lora.rank": r}), 11) for r in (0, 2))
    assert adapted.decoder.soft_moe_0.mixing_flops(8) == plain.decoder.soft_moe_0.mixing_flops(8)


def test_soft_moe_follows_its_formula():
    layer = stack("soft_moe[slots=2]").soft_moe_0
    x, w = X[0], np.asarray(layer.w_slots[...])
    scores = np.exp((x / np.linalg.norm(x, axis=1)[:, None]) @ (w / np.linalg.norm(w, axis=0)))
    slots = (scores / scores.sum(0)).T @ x
    outputs = np.stack([glu(slot, layer, i // 2) for i, slot in enumerate(slots)])
    close(output(layer, whole(X, causal=False))[0], scores / scores.sum(1)[:, None] @ outputs)


@pytest.mark.parametrize("selection", ["top", "threshold"])
def test_mixture_of_depths_runs_its_layers_on_the_chosen_tokens_alone(selection):
    layer = stack(f"mod[share=0.25,selection={selection}](global)").mod_0
    x, context = X[0], whole(X, causal=False)
    scores = x / np.sqrt((x**2).mean(1, keepdims=True)) @ np.asarray(layer.w_score[...])[:, 0]
    chosen = scores >= np.sort(scores)[-16] if selection == "top" else scores > 0
    inner = layer.inner(x[None, chosen], whole(x[None, chosen], causal=False))[0][0]
    expected = x.copy()
    expected[chosen] += (inner - x[chosen]) / (1 + np.exp(-scores[chosen, None]))
    found = output(layer, context)[0]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    np.testing.assert_array_equal(found[~chosen], x[~chosen])


def test_the_threshold_of_mixture_of_depths_finds_its_share_and_the_flops_follow():
    layer, training = (
        stack("mod[share=0.25](ffn)").mod_0,
        whole(X, train=True, key=jax.random.key(0)),
    )
    step = nnx.jit(lambda layer: layer(jnp.asarray(X), training)[2].means)
    first, *_ = [step(layer) for _ in range(12)]
    assert first["share"] == 1.25 * 0.25 and first["drop_rate"] > 0
    assert layer(X, whole(X))[2].means["share"] == pytest.approx(0.25, abs=0.01)
    full, part = (
        model_size(abstract_model(tiny({"model.layers": f"mod[share={s}](ffn)"}), 11), 16)
        for s in (1, 0.25)
    )
    assert full["flops_per_token"] - part["flops_per_token"] == 0.75 * 2 * 3 * 16 * 16


@pytest.mark.parametrize("value", [1 + 2**-10, -3 - 2**-7, 1.5, 1e-20])
def test_random_rounding_is_unbiased_and_to_a_neighbour(value):
    x = jnp.full((8, 100, 125), value)
    first, second = (np.float64(stochastic_round(x, jax.random.key(seed))) for seed in (0, 1))
    step = 2.0 ** (np.floor(np.log2(abs(value))) - 7)
    assert np.abs(first - value).max() < step
    assert abs(first.mean() - value) < 0.01 * step
    assert (first == second).all() == (value == 1.5)


def test_factored_moments_are_exact_for_each_experts_gradient_of_rank_1():
    rng = np.random.default_rng(0)
    grads = {"w": jnp.asarray(rng.normal(size=(9, 4, 1)) * rng.normal(size=(9, 1, 5)))}
    stage = scale_by_factored_moments(0.9, 1e-12)
    state = stage.init(grads)
    for _ in range(3):
        updates, state = stage.update(grads, state, None)
        close(updates["w"], np.sign(grads["w"]))


def test_diet_experts_hold_under_a_third_of_the_bytes():
    def state_bytes(diet):
        config = moe.hparams("attention_lm_moe_32b_diet").override({"moe.diet": diet})
        layout = Trainer(config, 32768, make_mesh("data=1")).layout
        return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(layout))

    assert state_bytes(True) < state_bytes(False) / 5


def test_diet_experts_learn_and_resume_exactly_when_scanned_and_accumulated(corpus, tmp_path):
    settings = {"model.layers": "(moe,mod(moe[router=sigmoid]))*2", "model.scan_repeats": 2}
    config = tiny(settings | {"moe.diet": True, "train.accumulate": 2, "train.steps": 30})
    options = {"problem": "text_file", "data": corpus, "mesh": "data=1"}
    early = moe.train(config, tmp_path / "split", steps=10, **options).model.decoder
    late = moe.train(config, tmp_path / "whole", **options).model.decoder
    moe.train(config, tmp_path / "split", **options)
    assert curve(tmp_path / "split")[10:] == curve(tmp_path / "whole")[10:]
    assert late.moe_1.w_in.dtype == jnp.bfloat16
    for path in ("moe_1.w_in", "mod_1.inner.moe_0.router.bias", "mod_1.threshold"):
        before, after = map(operator.attrgetter(path), (early, late))
        assert (before[...] != after[...]).mean() > 0.5
    assert curve(tmp_path / "whole")[-1]["train/loss"] < 3
