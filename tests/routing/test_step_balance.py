"""Balancing over a whole step: the router quantile, and the loss global_balance."""

import jax
import numpy as np
import pytest
import scipy.special

from moe_transformer.core.sharding import make_mesh
from moe_transformer.training.trainer import Trainer
from tests.reference.vectors import whole
from tests.routing.test_routers import moe
from tests.tiny import gradients, pack, tiny

QUIET = {"model.layers": "moe*2", "model.scan_repeats": 2, "model.dropout": 0}
# The two halves of the batch are of different domains.
ROWS = [[range(1 + i, 6)] * 3 for i in range(4)] + [[range(6, 11 - i)] * 2 for i in range(4)]


def trainer(settings, mesh="data=1"):
    return Trainer(tiny(QUIET | settings), 11, make_mesh(mesh))


def test_a_quantile_bias_is_that_of_the_papers_loop_and_evens_the_load():
    x = np.random.default_rng(0).normal(1, 2, (4, 1000, 8)).astype("f")
    router, context = moe(router="quantile", num_experts=8, k=2).router, whole(x, train=True)
    scores = scipy.special.expit(x.reshape(-1, 8) @ np.asarray(router.w_logits[...]))
    bias, loads = np.zeros(8), []
    for _ in range(12):
        loads.append(np.asarray(router(x, context).counts(context.valid)))
        cuts = np.sort(scores + bias)[:, -3:-2]
        bias = -np.quantile(scores - cuts, 1 - 2 / 8, axis=0)
        np.testing.assert_allclose(router.bias[...], bias - bias.mean(), atol=4e-3)
    assert loads[0].max() > 1500 and abs(loads[-1] - 1000).max() < 50


def test_a_quantile_bias_is_of_the_whole_step_on_any_mesh():
    def biases(accumulate, mesh):
        own = trainer({"moe.router": "quantile", "train.accumulate": accumulate}, mesh)
        return own.step(own.init(), pack(*ROWS, length=16), 0)[0].buffers

    whole_step, in_parts = biases(1, "data=1"), biases(2, "data=2,expert=2")
    assert abs(whole_step["decoder/moe_0/router/bias"]).max() > 1e-3
    for path, wanted in whole_step.items():
        np.testing.assert_allclose(in_parts[path], wanted, atol=1e-5)


@pytest.mark.parametrize("mesh", ["data=1", "data=2,expert=2"])
def test_global_balance_in_micro_batches_is_the_balance_of_the_whole_batch(mesh):
    def of(loss, accumulate, mesh="data=1"):
        losses = {"balance": 0, "z": 0} | {loss: 1}
        settings = {"moe.router": "top_k", "moe.losses": losses, "train.accumulate": accumulate}
        grads, stats = gradients(trainer(settings, mesh), pack(*ROWS, length=16))
        return grads, stats.losses[f"decoder/moe_1/{loss}"]

    found, wanted = of("global_balance", 2, mesh), of("balance", 1)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-6), found, wanted)
    if mesh == "data=1":
        assert abs(of("balance", 2)[1] - wanted[1]) > 1e-3
