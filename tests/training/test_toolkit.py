"""What each option does to one step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from flax import nnx

import moe_transformer as moe
from moe_transformer import Experiment, register
from moe_transformer.core.sharding import make_mesh
from moe_transformer.layers import Layer, Stats
from moe_transformer.models import Stack
from moe_transformer.training.diagnosis import first_fault
from moe_transformer.training.trainer import Trainer
from tests.bodies import body_config
from tests.reference.vectors import whole
from tests.tiny import by_layer, gradients, pack, tiny

close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6)
BATCH = pack(*([np.arange(n, n + 12) % 11] for n in range(8)), length=16)
PLAIN = {
    "model": {"layers": "ffn*3", "scan_repeats": 2, "dropout": 0},
    "train": {"optimizer": "sgd", "beta1": 0, "clip_norm": 0, "weight_decay": 0},
    "train.schedule": "piecewise",
    "train.warmup_steps": 0,
    "train.learning_rate": 0.5,
}


def steps(settings, count=1):
    """The states from the first on, and the last statistics."""
    trainer = Trainer(tiny(PLAIN).override(settings), 11, make_mesh("data=1"))
    state, states = trainer.init(), []
    for done in range(count + 1):
        states.append(by_layer(trainer, state))
        if done < count:
            state, stats = trainer.step(state, BATCH, done)
    return states, stats, trainer


@functools.cache
def plain():
    (before, after), stats, trainer = steps({})
    grads = {path: (w - after.weights[path]) / 0.5 for path, w in before.weights.items()}
    return before.weights, grads, stats, trainer


def test_rules_act_on_single_repeats_of_a_scanned_stack():
    rules = {
        "freeze": {"ffn_[01]/": True, "ffn_1/w_(in|gate)": False, "embedding": True},
        "learning_rate.ffn_2/w_in": 3,
        "weight_decay": {"ffn_2/w_in": 0.5, "decoder_out": 0.25, "ffn_2/w_out": 0},
        "l1.ffn_1/w_in": 0.01,
        "l2.ffn_1/w_gate": 0.2,
    }
    (_, after), stats, _ = steps({"rules": rules, "train.weight_decay": 0.1})
    w, g, _, _ = plain()
    terms = {
        **{p: (0, 0) for p in w if "ffn_0/" in p or "embedding" in p or "ffn_1/w_out" in p},
        **{p: (1, 0) for p in w if "_pre/" in p or "ffn_2/w_out" in p},
        "decoder/ffn_2/w_gate": (1, 0.1 * w["decoder/ffn_2/w_gate"]),
        "decoder/ffn_2/w_in": (3, 0.5 * w["decoder/ffn_2/w_in"]),
        "decoder_out/norm/scale": (1, 0.25),
        "decoder/ffn_1/w_in": (1, 0.1 * (a := w["decoder/ffn_1/w_in"]) + 0.01 * np.sign(a)),
        "decoder/ffn_1/w_gate": (1, (0.1 + 0.2) * (b := w["decoder/ffn_1/w_gate"])),
    }
    for path in w:
        rate, more = terms[path]
        close(after.weights[path], w[path] - 0.5 * rate * (g[path] + more), err_msg=path)
    close([stats.losses["l1"], stats.losses["l2"]], [0.01 * abs(a).sum(), 0.1 * (b**2).sum()])


def test_a_frozen_array_has_no_moments_and_no_ema():
    settings = {"rules.freeze.ffn_0/": True, "train.ema_decay": 0.5, "train.optimizer": "adamw"}
    (_, state), _, trainer = steps(settings)
    assert set(state.frozen) == {f"decoder/ffn_0/w_{name}" for name in ("in", "gate", "out")}
    assert state.optimizer["direction"].mu.keys() == state.ema.keys() == state.params.keys()
    assert not state.frozen.keys() & state.params.keys()
    assert trainer.paths.repeats["decoder/ffn_1/w_in"][1:] == ["decoder/ffn_2/w_in"]


def test_a_run_resumes_with_other_arrays_frozen(tmp_path, corpus, monkeypatch):
    def pairs(params):
        return {path: (0 * a, 0 * a) for path, a in params.items()}

    nested = optax.GradientTransformation(pairs, lambda grads, state, _: (grads, state))
    monkeypatch.setitem(
        register.optimizer.plug_ins, "sgd", lambda _: optax.chain(optax.trace(0.5), nested)
    )

    def train(frozen, steps):
        config = tiny(PLAIN).override({"rules.freeze": {frozen: True}, "train.ema_decay": 0.5})
        config = config.override({"train.beta1": 0.5, "train.learning_rate": 0.01})
        moe.train(config, tmp_path, problem="text_file", data=corpus, steps=steps, mesh="data=1")
        stack = moe.load(tmp_path, settings={"train.ema_decay": 0}).model.decoder
        return [np.array(getattr(stack, f"ffn_{i}").w_in[...]) for i in range(3)]

    before, after = train("ffn_0/", 2), train("ffn_2/", 4)
    assert [(a == b).all() for a, b in zip(before, after, strict=True)] == [False, False, True]


def test_an_objective_sees_the_model_and_the_batch(monkeypatch):
    def doubled(config, model, batch, key):
        loss, stats = register.objective["likelihood"](config, model, batch, key)
        size = model.logits(model(batch)[0]).std()
        return loss, stats | Stats(losses={"again": loss}, means={"size": size})

    monkeypatch.setitem(register.objective.plug_ins, "doubled", doubled)
    (w, after), stats, _ = steps({"train.objective": "doubled", "train.accumulate": 2})
    jax.tree.map(close, after.weights, jax.tree.map(np.subtract, w.weights, plain()[1]))
    close([stats.losses["again"], stats.means["loss"]], plain()[2].means["loss"])
    assert stats.means["size"] > 0


def test_a_users_loss_at_a_weight_of_0_is_not_computed(monkeypatch):
    monkeypatch.setitem(register.balance_loss.plug_ins, "wild", lambda r, _: r.logits.sum() / 0)
    _, stats, _ = steps({"model.layers": "moe", "moe.losses.wild": 0})
    assert stats.means["skipped_steps"] == 0


def test_the_norms_of_each_layer():
    _, grads, stats, trainer = plain()
    found = trainer.pure.norms.named(stats.means["layer_grad_norms"])
    assert list(found) == ["decoder_out", "symbols", *(f"decoder/ffn_{i}" for i in range(3))]
    for name, norm in found.items():
        own = [g.ravel() for path, g in grads.items() if path.startswith(name)]
        close(norm, np.linalg.norm(np.concatenate(own)), rtol=1e-3)
    close(stats.means["grad_norm"], np.linalg.norm(list(found.values())))


def test_weight_noise_moves_the_loss_and_not_the_weights_whether_scanned_or_not():
    settings = {"rules.noise.ffn_[12]/": 0.3, "train.learning_rate": 0}
    (before, after), stats, _ = steps(settings)
    jax.tree.map(np.testing.assert_array_equal, before.weights, after.weights)
    assert abs(stats.means["loss"] - plain()[2].means["loss"]) > 0.01
    close(steps(settings | {"model.scan_repeats": 9})[1].means["loss"], stats.means["loss"])


def test_steps_too_small_for_bfloat16_still_add_up_and_the_average_follows():
    settings = {"rules.dtype..": "bfloat16", "train.ema_decay": 0.5, "train.learning_rate": 1e-4}
    states, _, _ = steps(settings | {"rules.weight_decay.embedding": 5}, 3)
    path = "symbols/embedding"
    assert {a.dtype for a in states[-1].weights.values()} == {jnp.dtype("bfloat16")}
    w = [state.weights[path][11:].astype(float) for state in states]  # These have no gradient.
    assert 1 - abs(w[3]).sum() / abs(w[0]).sum() == pytest.approx(3 * 5e-4, rel=0.25)
    close(states[3].ema[path][11:], (w[1] + 2 * w[2] + 4 * w[3]) / 7, rtol=1e-5)


def test_dropout_anneals_to_nothing():
    settings = {"model.dropout": 0.5, "train.dropout_anneal_steps": 4}
    trainer = Trainer(tiny(PLAIN).override(settings), 11, make_mesh("data=1"))
    early, *late = (gradients(trainer, BATCH, n)[1].means["loss"] for n in (0, 4, 9))
    close(late, plain()[2].means["loss"])
    assert abs(early - late[0]) > 0.01


def test_activation_gradients_are_clipped_for_each_token():
    stack = Stack(Experiment(), 4, nnx.Rngs(0), "timing")
    x, pull = jnp.zeros((1, 2, 4)), np.array([[[3, 4, 0, 0], [0, 0.3, 0.4, 0]]])
    found = jax.grad(lambda x: (stack(x, whole(x, gradient_limit=1.0))[0] * pull).sum())(x)
    close(found[0], [[0.6, 0.8, 0, 0], [0, 0.3, 0.4, 0]])
    _, stats, trainer = steps({"train.clip_activation_gradients": 1e-6})
    free, clipped = (
        trainer.pure.norms.named(s.means["layer_grad_norms"]) for s in (plain()[2], stats)
    )
    close(clipped["decoder/ffn_2"], free["decoder/ffn_2"])
    assert clipped["decoder/ffn_1"] < free["decoder/ffn_1"] / 100


def test_muon_orthogonalises_each_expert_alone_and_leaves_the_rest_to_adam():
    rng = np.random.default_rng(0)
    experts = rng.normal(size=(2, 25, 4)) * np.array([1e-3, 1])[:, None, None]
    grads = {"decoder/moe_0/w_in": experts, "decoder/moe_0/router/w_logits": experts[1]}
    grads = jax.tree.map(jnp.float32, grads | {"symbols/embedding": experts[1]})
    optimizer = register.optimizer["muon"](Experiment())
    found, _ = optimizer.update(grads, optimizer.init(grads), grads)
    u, _, vt = np.linalg.svd(experts, full_matrices=False)
    inner = u.mT @ found.pop("decoder/moe_0/w_in") @ vt.mT  # Its scale is 0.2 · √25.
    np.testing.assert_allclose(inner, inner * np.eye(4), atol=1e-3)
    assert inner.diagonal(0, 1, 2).min() > 0.6 and inner.max() < 1.25
    for direction in found.values():
        close(direction, np.sign(experts[1]), atol=1e-3)


def test_sgd_has_momentum():
    optimizer = register.optimizer["sgd"](Experiment({"train.beta1": 0.5}))
    grads = {"w": jnp.array([0.2])}
    _, state = optimizer.update(grads, optimizer.init(grads), grads)
    close(optimizer.update(grads, state, grads)[0]["w"], 0.3)


@pytest.mark.parametrize("name", ["focal", "sigmoid"])
def test_the_other_losses(name):
    logits, targets = np.array([[[1, -2, 0.5], [0, 40, 0]]], np.float32), np.array([[2, 1]])
    config = Experiment({"train": {"loss": name, "focal_gamma": 0.5}})

    def objective(logits):
        return register.loss[name](config, logits, targets)

    hot = np.eye(3)[targets]
    p = (scipy.special.softmax(logits.astype(float), -1) * hot).sum(-1)
    wanted = {
        "focal": -((1 - p) ** 0.5) * np.log(p),
        "sigmoid": np.logaddexp(0, (1 - 2 * hot) * logits).sum(-1),
    }
    close(objective(logits), wanted[name])
    assert np.isfinite(jax.grad(lambda z: objective(z).sum())(logits)).all()


class Fragile(Layer):
    """On token 12 its output is not finite, and on token 13 only its gradient."""

    def __init__(self, config, width, rngs):
        self.zero = nnx.Param(jnp.zeros(()))
        self.calls = nnx.Variable(jnp.zeros(()))

    def __call__(self, x, context, state=None):
        self.calls[...] += context.train
        root = jnp.sqrt(self.zero[...] ** 2 + (context.tokens != 13) - 2 * (context.tokens == 12))
        return x * root[..., None], state, Stats()


@pytest.mark.parametrize(
    ("token", "fault"),
    [(12, "the output of decoder/fragile_0 is nan"), (13, "the gradient of decoder/fragile_0 is")],
)
def test_a_bad_step_changes_nothing_and_its_first_layer_is_found(monkeypatch, token, fault):
    monkeypatch.setitem(register.layer.plug_ins, "fragile", Fragile)
    settings = {"model.layers": "ffn,fragile,ffn", "train.ema_decay": 0.9}
    trainer = Trainer(tiny(settings), 16, make_mesh("data=1"))
    state, _ = trainer.step(trainer.init(), BATCH, 0)
    before = jax.tree.map(np.array, state)
    bad = BATCH | {"tokens": np.where(BATCH["tokens"] == 3, token, BATCH["tokens"])}
    for done in (1, 2):
        state, stats = trainer.step(state, bad, done)
    assert stats.means["skipped_in_a_row"] == stats.means["skipped_steps"] == 2
    before.optimizer["skipped"] = {"total": 2, "in_a_row": 2}
    jax.tree.map(np.testing.assert_array_equal, state, before)
    assert first_fault(trainer, state, bad, 2).startswith(fault)
    _, stats = trainer.step(state, BATCH, 3)
    assert (stats.means["skipped_in_a_row"], stats.means["skipped_steps"]) == (0, 2)


def test_a_fault_in_an_encoder_is_not_blamed_on_the_decoder_that_reads_it(monkeypatch):
    monkeypatch.setitem(register.layer.plug_ins, "fragile", Fragile)
    layers = {"model.encoder_layers": "fragile", "model.layers": "cross"}
    trainer = Trainer(body_config("transformer_moe").override(layers), 16, make_mesh("data=1"))
    inputs = {f"input_{name}": BATCH[name] for name in ("positions", "segments")}
    batch = BATCH | inputs | {"inputs": np.full_like(BATCH["tokens"], 12)}
    assert first_fault(trainer, trainer.init(), batch, 0).startswith(
        "the output of encoder/fragile"
    )
