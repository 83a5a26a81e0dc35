"""Routers that give tokens different numbers of experts, and what they are charged."""

import jax
import numpy as np
import pytest
import scipy.special
from flax import nnx

import moe_transformer as moe
from moe_transformer.core.context import Context
from moe_transformer.core.parameters import arrays, with_arrays
from moe_transformer.models import abstract_model, model_size
from moe_transformer.routing.groups import Groups
from moe_transformer.runs import read_metrics
from moe_transformer.runs.record import read_record
from tests.reference.vectors import whole
from tests.tiny import tiny

X = jax.random.normal(jax.random.key(0), (1, 101, 8))


def layer(router, more=None, **settings):
    config = moe.Experiment({"moe": {"hidden_sizes": 8, "router": router} | settings})
    return moe.register.layer["moe"](config.override(more or {}), 8, nnx.Rngs(0))


def every_output(own):
    """[T, E, D], from a router that sends every token to one expert with a gate of 1."""
    ones = np.ones((1, 101, 1), np.float32)
    context = Context(positions=ones[..., 0], segments=ones[..., 0])
    each = [own.experts(X, np.full(ones.shape, e, np.int32), ones, context)[0] for e in range(8)]
    return np.stack(each, 1)


def logits(own):
    return np.asarray(X[0]) @ np.asarray(own.router.w_logits[...])


def test_relu_gates_by_the_positive_logits_and_its_penalty_steers_towards_k():
    own = layer("relu")
    y, _, stats = own(X, whole(X))
    gates = logits(own).clip(0)
    np.testing.assert_allclose(y[0], np.einsum("te,ted->td", gates, every_output(own)), atol=1e-5)
    assert stats.means["experts_per_token"] == pytest.approx((gates > 0).sum(1).mean())
    norm = 8 / 2 * ((gates > 0).mean(0) * gates.mean(0)).sum()
    assert stats.losses["sparsity"] == pytest.approx(1e-8 * norm, rel=1e-4, abs=0)
    for k, factor in ((2, 1.2), (7, 1 / 1.2)):
        own = layer("relu", k=k)
        own(X, Context(positions=whole(X).positions, segments=whole(X).segments, train=True))
        assert own.router.penalty[...] == pytest.approx(1e-8 * factor, rel=1e-5, abs=0)


def test_top_p_takes_the_fewest_experts_that_reach_p():
    own = layer("top_p", {"top_p.p": 0.6})
    ids = np.asarray(own.router(X, whole(X)).expert_ids[0])
    for chosen, p in zip(ids, scipy.special.softmax(logits(own), -1), strict=True):
        chosen = chosen[chosen >= 0]
        assert chosen.tolist() == np.argsort(-p)[: len(chosen)].tolist()
        assert p[chosen[:-1]].sum() < 0.6 <= p[chosen].sum() + 1e-6


def test_a_zero_computation_expert_returns_its_input():
    own = layer("zero_experts", k=3)
    routing, (y, _, stats) = own.router(X, whole(X)), own(X, whole(X))
    outputs = np.concatenate([every_output(own), np.repeat(X[0][:, None], 4, 1)], 1)
    ids = np.asarray(routing.expert_ids[0])
    chosen = np.take_along_axis(outputs, ids[..., None], 1)
    np.testing.assert_allclose(y[0], np.einsum("tk,tkd->td", routing.gates[0], chosen), atol=1e-5)
    assert stats.means["experts_per_token"] == pytest.approx((ids < 8).sum(1).mean())


@pytest.mark.parametrize("router", moe.register.router)
def test_no_router_uses_a_masked_expert(router):
    own = layer(router, masked_experts=[1, 4])
    context = Context(positions=whole(X).positions, segments=whole(X).segments, causal=False,
                      tokens=whole(X).positions, tasks=0 * whole(X).positions)  # fmt: skip
    spoiled = {
        p: a.at[np.array([1, 4])].add(9) if a.ndim == 3 else a for p, a in arrays(own).items()
    }
    y, other = (jax.jit(lambda m: m(X, context)[0])(m) for m in (own, with_arrays(own, spoiled)))
    assert (y == other).all() and np.abs(y).max() > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"moe.router": "relu"},
        pytest.param({"moe.router": "top_k", "moe.capacity_factor": 0.5}, marks=pytest.mark.slow),
    ],
)
def test_a_run_is_charged_for_the_experts_that_ran(settings, corpus, tmp_path):
    config = tiny(settings | {"model.layers": "moe", "train.steps": 3})
    moe.train(config, tmp_path, problem="text_file", data=corpus, mesh="data=1")
    rows = list(read_metrics(tmp_path))
    used = [row["train/decoder/moe_0/experts_per_token"] for row in rows]
    fixed, expert = 2 * 16 * (384 + 4), 2 * 3 * 16 * 16  # The vocabulary is padded.
    wanted = np.cumsum([3 * 8 * 16 * (fixed + n * expert) for n in used])
    np.testing.assert_allclose([row["flops"] for row in rows], wanted, 1e-5)
    assert abs(used[0] - 2) > 0.01
    assert read_record(tmp_path).size == model_size(abstract_model(config, 257), 16)


@pytest.mark.parametrize("router", ["top_k", "relu", "top_p", "sigmoid"])
def test_another_router_takes_the_same_weights(trained, router):
    run = moe.load(trained.directory, settings={"moe.router": router}, mesh="data=1")
    (ours,), (theirs,) = (moe.route(own, "the cat").values() for own in (run, trained))
    np.testing.assert_allclose(ours.logits, theirs.logits, atol=1e-5)
    assert (ours.logits.argmax(1) == theirs.expert_ids[:, 0]).all() and len(ours) == 3


def test_groups_with_a_masked_expert_are_judged_by_the_others():
    router = layer("top_k", masked_experts=[0, 2]).router
    scores = router.without_masked(np.array([[[0.9, 0.2, 0.9, 0.6]]], np.float32))
    assert Groups(2, 1, judged_by=2).limited(scores).argmax() == 3
