import functools

import jax
import numpy as np
import optax
import pytest
import scipy.linalg

from moe_transformer import Experiment, register
from moe_transformer.core.sharding import make_mesh
from moe_transformer.training.trainer import Trainer
from tests.tiny import gradients as first_gradients
from tests.tiny import pack, tiny

close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6)
LONG, SHORT = [range(1, 11), range(2, 7)], [[4, 2]]


def gradients(rows, settings):
    quiet = {"model.dropout": 0, "moe.router": "top_k", "train.batch_size": len(rows)}
    trainer = Trainer(tiny(quiet | settings), 11, make_mesh("data=1"))
    grads, stats = first_gradients(trainer, pack(*rows, length=16))
    return grads, stats.losses, stats.means


def test_accumulation_weights_micro_batches_by_their_real_tokens():
    settings = {"moe.losses.balance": 0, "train.z_loss": 0.1, "train.label_smoothing": 0.1}
    split, whole = (
        gradients([LONG, SHORT, []], settings | {"train.accumulate": n}) for n in (3, 1)
    )
    jax.tree.map(close, split, whole)


def test_padding_changes_no_gradient():
    jax.tree.map(close, gradients([LONG, []], {}), gradients([LONG], {}))


def test_accumulation_keeps_the_balance_loss_at_its_scale():
    split, whole = (gradients([LONG, LONG], {"train.accumulate": n}) for n in (2, 1))
    jax.tree.map(close, split, whole)
    assert split[1]["decoder/moe_0/balance"] >= 0.009


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor", "sgd", "muon"])
def test_an_optimizer_gives_a_direction_of_the_size_of_one(optimizer):
    params = {"w": np.ones((2, 2), np.float32), "scale": np.ones(2, np.float32)}
    params["decoder/w"] = hadamard = np.float32(scipy.linalg.hadamard(4))
    config = Experiment({"train": {"optimizer": optimizer, "clip_norm": 0}})
    transform = register.optimizer[optimizer](config)
    direction, _ = transform.update(params, transform.init(params), params)
    if optimizer == "muon":  # Equal singular values, of 1/2 once normalised, and an RMS of 0.2.
        value = 0.5
        for _ in range(5):  # Newton-Schulz, with the coefficients of Jordan et al. (2024)
            value = 3.4445 * value - 4.775 * value**3 + 2.0315 * value**5
        params["decoder/w"] = 0.2 * value * hadamard
    jax.tree.map(close, direction, params)


def test_muonh_turns_each_experts_matrix_by_the_rate_and_holds_its_norm():
    settings = {"optimizer": "muonh", "weight_decay": 0.5, "clip_norm": 0, "warmup_steps": 2}
    config = tiny({"train": settings, "model.dropout": 0, "moe.router": "top_k"})
    trainer, batch = Trainer(config, 11, make_mesh("data=1")), pack(*[LONG] * 8, length=16)
    path, state = "decoder/moe_0/w_in", trainer.init()
    first, grads = np.array(state.params[path]), first_gradients(trainer, batch)[0][path]
    state = trainer.step(state, batch, 0)[0]
    for w, u, found in zip(first, grads, state.params[path], strict=True):
        u = u / np.linalg.norm(u)
        for _ in range(5):
            u = 3.4445 * u - 4.775 * (square := u @ u.T) @ u + 2.0315 * square @ square @ u
        moved = w - trainer.hyper(0).learning_rate * np.linalg.norm(w) * u / np.linalg.norm(u)
        close(found, moved * np.linalg.norm(w) / np.linalg.norm(moved), atol=1e-5)
    for done in range(1, 20):
        state = trainer.step(state, batch, done)[0]
    close(*(np.linalg.norm(w, axis=(1, 2)) for w in (state.params[path], first)))
    assert np.abs(state.params[path] - first).mean() > 0.01


def test_gradients_are_clipped_before_the_optimizer_sees_them():
    trainer = Trainer(
        tiny({"model.layers": "ffn", "train.clip_norm": 1e-3}), 11, make_mesh("data=1")
    )
    state, stats = trainer.step(trainer.init(), pack(*[[range(1, 9)]] * 8, length=16), 0)
    assert stats.means["grad_norm"] > 0.01
    close(1e4 * optax.tree.norm(state.optimizer["direction"].mu), 1)


@pytest.mark.parametrize(
    ("schedule", "settings", "rates"),
    [
        ("cosine", {}, {0: 0.1, 9: 1, 10: 1, 55: 0.55, 100: 0.1, 500: 0.1}),
        ("wsd", {}, {0: 0.1, 9: 1, 80: 1, 90: 0.55, 100: 0.1}),
        ("cosine", {"warmup_steps": 4000}, {0: 0.02, 49: 1, 100: 0.1}),
        ("wsd", {"steps": 1}, {0: 1}),
        ("cosine", {"steps": 1}, {0: 1}),
        (
            "piecewise",
            {"milestones": "20,30", "milestone_fractions": "0.5,0.1"},
            {0: 0.1, 19: 1, 20: 0.5, 29: 0.5, 30: 0.1},
        ),
        ("noam", {"warmup_steps": 200}, {49: 10 / 160, 199: 5 / 160}),
    ],
)
def test_schedules(schedule, settings, rates):
    train = {"steps": 100, "warmup_steps": 10, "learning_rate": 1} | settings
    rate = register.schedule[schedule](Experiment({"train": train, "model.hidden_size": 128}))
    close([rate(np.int32(step)) for step in rates], list(rates.values()))
    close(jax.jit(rate)(np.array(list(rates))), list(rates.values()))
