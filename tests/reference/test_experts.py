import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from moe_transformer import Experiment, register
from moe_transformer.routing.noisy_top_k import NoisyTopK
from tests.reference.vectors import cases, check_output_and_gradient, close, holding, layer, whole


@pytest.fixture(autouse=True)
def stored_noise(case, monkeypatch):
    monkeypatch.setattr(NoisyTopK, "noise", lambda _, context, shape: case["noise"].reshape(shape))


@cases("gating_*")
def test_noisy_top_k(case):
    width, experts = case["w_gate"].shape
    router = NoisyTopK(Experiment(), width, experts, case["k"], nnx.Rngs(0))
    context = whole(case["x"][None], train=case["train"])
    inputs = {name: case[name] for name in ("x", "w_gate", "w_noise")}

    def route(x, w_gate=case["w_gate"], w_noise=case["w_noise"]):
        return holding(router, {"w_logits": w_gate, "w_noise": w_noise})(x[None], context)

    def gates(x):
        routing = route(x)
        return (routing.chosen(context.valid) * routing.gates[..., None]).sum(2)[0]

    def loss(inputs):
        return sum(register.balance_loss[n](route(**inputs), context) for n in router.losses)

    check_output_and_gradient(gates, case, output="gates")
    routing = route(jnp.asarray(case["x"]))
    close(gates(case["x"]).sum(0), case["importance"])
    load = routing.counts(context.valid) if routing.load is None else routing.load.sum((0, 1))
    close(load, case["load"])
    for name in ("importance", "load"):
        close(register.balance_loss[name](routing, context), case[f"cv2_{name}"])
    value, grads = jax.jit(jax.value_and_grad(loss))(inputs)
    close(value, case["loss"])
    for name in inputs if case["train"] else ():
        close(grads[name], case[f"loss_grad_{name}"])


@cases("moe_*")
def test_moe(case):
    width, experts = case["w_gate"].shape
    stored = [case[name] for name in sorted(case) if name.startswith("expert_w")]
    first, *middle, last = [w * (width / w.shape[1]) ** 0.5 for w in stored]
    settings = {
        "router": "noisy_top_k",
        "num_experts": experts,
        "k": case["k"],
        "hidden_sizes": [w.shape[2] for w in stored[:-1]],
        "activation": "relu",
        "gated": False,
        "losses": {"importance": case["loss_coef"], "load": case["loss_coef"]},
    }
    weights = {"router/w_logits": case["w_gate"], "router/w_noise": case["w_noise"]}
    weights |= {"w_in": first, "w_out": last} | {f"w_hidden/{i}": w for i, w in enumerate(middle)}
    moe = layer("moe", width, {"moe": settings}, weights)
    context = whole(case["x"], train=case["train"])
    check_output_and_gradient(lambda x: moe(x, context)[0], case)
    losses = moe(jnp.asarray(case["x"]), context)[2].losses
    close(sum(losses.values()) / case["loss_coef"], case["loss"] / case["loss_coef"])
