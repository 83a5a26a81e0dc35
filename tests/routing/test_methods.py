"""Each router against its formula in NumPy, and the small cases that capacity must hold."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_transformer import Experiment, UserError, register
from moe_transformer.core.parameters import arrays, with_arrays
from moe_transformer.core.sharding import make_mesh
from moe_transformer.models import Stack, abstract_model, model_size
from moe_transformer.routing import Routing
from moe_transformer.routing.capacity import limit
from moe_transformer.training.logging.summary import summarise
from moe_transformer.training.trainer import Trainer
from tests.reference.vectors import whole
from tests.tiny import pack, tiny

X = np.asarray(jax.random.normal(jax.random.key(0), (2, 300, 8)))
TRAINING = whole(X, train=True, key=jax.random.key(1))


def moe(router, settings=None, **own):
    config = Experiment({"moe": {"hidden_sizes": 8, "router": router} | own} | (settings or {}))
    return register.layer["moe"](config, 8, nnx.Rngs(0))


def holding(module, **values):
    return with_arrays(module, arrays(module) | {k: jnp.asarray(v) for k, v in values.items()})


def logits(router):
    return X @ np.asarray(router.w_logits[...])


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def dense(routing, context=TRAINING):
    return np.asarray((routing.chosen(context.valid) * routing.gates[..., None]).sum(2))


def test_switch_jitters_the_routers_input_and_not_the_experts():
    layer = moe("switch", {"switch.jitter": 0.3}, k=2)
    routing = layer.router(X, TRAINING)
    assert routing.expert_ids.shape == (2, 300, 1)
    assert not np.allclose(routing.logits, logits(layer.router), atol=1e-3)
    expected = layer.experts(X, routing.expert_ids, routing.gates, TRAINING)
    np.testing.assert_allclose(layer(X, TRAINING)[0], expected, atol=1e-6)
    assert layer.w_in.active == 1 / 8


def test_gshard_takes_a_random_second_expert_by_its_gate_and_in_training_only():
    router = moe("gshard", {"gshard": {"second": "random", "threshold": 0.5}}).router
    router = holding(router, w_logits=10 * router.w_logits[...])
    routing = router(X, TRAINING)
    taken, chances = routing.expert_ids[..., 1] >= 0, 2 * routing.gates[..., 1]
    for some in (chances < 0.4, chances >= 0.4):
        assert taken[some].mean() == pytest.approx(float(chances[some].mean()), abs=0.07)
    assert (router(X, whole(X)).expert_ids >= 0).all()


def test_sigmoid_chooses_by_biased_scores_in_the_best_groups_and_gates_without_the_bias():
    settings = {"sigmoid": {"num_groups": 4, "groups_per_token": 2, "scale": 2.5}}
    bias = np.linspace(-0.1, 0.1, 12, dtype=np.float32)
    router = holding(moe("sigmoid", settings, num_experts=12, k=3).router, bias=bias)
    found = dense(router(X, whole(X)))[0]
    for scores, gates in zip(1 / (1 + np.exp(-logits(router)[0])), found, strict=True):
        biased = scores + bias
        groups = sorted(range(4), key=lambda g: -np.sort(biased[3 * g : 3 * g + 3])[1:].sum())[:2]
        chosen = sorted((e for e in range(12) if e // 3 in groups), key=lambda e: -biased[e])[:3]
        expected = np.isin(range(12), chosen) * scores
        np.testing.assert_allclose(gates, 2.5 * expected / expected.sum(), atol=1e-6)


@pytest.mark.parametrize(("mesh", "accumulate"), [("data=1", 1), ("data=2,expert=2", 2)])
def test_the_sigmoid_bias_moves_once_a_step_by_the_global_counts(mesh, accumulate):
    config = tiny({"moe.router": "sigmoid", "model.layers": "moe", "train.accumulate": accumulate})
    trainer = Trainer(config, 11, make_mesh(mesh))
    rows = np.random.default_rng(0).integers(11, size=(8, 1, 13))
    state, stats = trainer.step(trainer.init(), pack(*rows, length=16), 0)
    counts = np.asarray(stats.counts["decoder/moe_0/experts"])
    assert counts.sum() == 8 * 13 * 2
    bias = state.buffers["decoder/moe_0/router/bias"]
    np.testing.assert_allclose(bias, 1e-3 * np.sign(counts.mean() - counts))


@pytest.mark.parametrize("batch", ["previous", "current"])
def test_sinkhorn_evens_out_a_skewed_router(batch):
    router = moe("sinkhorn", {"sinkhorn": {"batch": batch, "iterations": 50}}, k=1).router
    router, x = holding(router, w_logits=3 * np.eye(8, dtype=np.float32)), X + np.arange(8) / 3
    first, later = (router(x, context).counts(TRAINING.valid) for context in (TRAINING, whole(X)))
    assert later.max() < 1.2 * 75 < 2 * 75 < np.bincount(x.argmax(-1).ravel()).max()
    assert (first == later).all() == (batch == "current")
    plan = np.exp(3 * x).reshape(-1, 8)
    for _ in range(200):
        plan /= plan.sum(0)
        plan /= plan.sum(1, keepdims=True)
    np.testing.assert_array_equal(router(x, whole(X)).expert_ids.ravel(), plan.argmax(1))


@pytest.mark.parametrize("k", [1, 3, 8])
def test_hash_gives_each_token_id_k_distinct_experts_evenly(k):
    router, tokens = moe("hash", k=k).router, jnp.arange(8000).reshape(2, -1) % 4000
    x = jax.random.normal(jax.random.key(0), (2, 4000, 8))
    gates = dense(router(x, context := whole(x, tokens=tokens)), context)
    np.testing.assert_array_equal(gates[0], gates[1])
    assert ((gates == np.float32(1 / k)).sum(-1) == k).all()
    np.testing.assert_allclose(gates.mean((0, 1)), 1 / 8, rtol=0.15)


def test_each_expert_chooses_the_best_share_of_each_document():
    router, lengths = moe("expert_choice").router, [101, 2, 150]
    batch = pack([[0] * n for n in lengths], [], length=300)
    context = whole(X, causal=False).replace(**{k: batch[k] for k in ("positions", "segments")})
    found, p = dense(router(X, context), context)[0], softmax(logits(router))[0]
    for start, stop in itertools.pairwise(np.cumsum([0, *lengths])):
        least = np.sort(p[start:stop], 0)[-int(np.ceil((stop - start) / 4))]
        np.testing.assert_allclose(found[start:stop], (p * (p >= least))[start:stop], atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"moe.router": "expert_choice"}, "model.allow_noncausal=true"),
        ({"moe.router": "sinkhorn", "sinkhorn.batch": "current"}, "model.allow_noncausal=true"),
        ({"model.layers": "soft_moe"}, "a slot mixes all the tokens"),
        ({"moe.router": "expert_choice", "moe.capacity_factor": 1}, "takes no moe.capacity_factor"),
        ({"moe.router": "sigmoid", "sigmoid.num_groups": 3}, "does not divide 4 experts"),
        ({"moe.router": "sigmoid", "sigmoid.num_groups": 4}, "use 2 to 4"),
        ({"moe.granularity": 2, "moe.router": "switch"}, "switch fixes it"),
        ({"model.layers": "mod(local_2d)"}, "cannot wrap a layer that reads a grid"),
        ({"moe.diet": True, "train.optimizer": "adafactor"}, "Use train.optimizer=adamw"),
        ({"moe.granularity": 3}, "does not divide moe.hidden_sizes=16"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        Trainer(tiny(settings), 11, make_mesh("data=1"))


@pytest.mark.parametrize("router", [r for r in register.router if register.router[r].tokens_choose])
def test_8_identical_tokens_at_capacity_2_give_6_drops_of_exactly_zero(router):
    factor = 0.5 if router == "gshard" else 1  # It always takes two experts.
    layer = moe(router, {"train.seq_len": 8}, k=1, num_experts=4, capacity_factor=factor)
    x = jnp.ones((1, 8, 8))
    y, _, stats = jax.jit(lambda m: m(x, whole(x, tokens=jnp.ones((1, 8), int))))(layer)
    assert (y[0] != 0).any(-1).tolist() == [True] * 2 + [False] * 6
    assert stats.means["drop_rate"] == 6 / 8


def test_only_the_classic_order_lets_a_later_first_choice_evict_a_second_one():
    routing = Routing(jnp.array([[[0, 1], [1, 0]]]), jnp.ones((1, 2, 2)), jnp.zeros((1, 2, 2)))
    kept = [limit(routing, whole(routing.logits, causal=c), 1)[0].expert_ids for c in (True, False)]
    assert [ids[0].tolist() for ids in kept] == [[[0, 1], [-1, -1]], [[0, -1], [1, -1]]]


def test_two_layers_that_collapse_onto_different_experts_each_have_a_loss_near_4():
    config = tiny({"moe": {"router": "switch", "num_experts": 4, "losses": {"balance": 1}}})
    stack, x = Stack(config, 4, nnx.Rngs(0), "moe+moe"), jnp.ones((1, 300, 4))
    weights = {f"moe_{i}/router/w_logits": np.outer(np.ones(4), 2.5 * np.eye(4)[i]) for i in (0, 1)}
    row = summarise(holding(stack, **weights)(x, whole(x))[2], {}, {}, set())
    assert row["train/aux_loss"] == pytest.approx(8, abs=0.01)
    assert row["train/moe_1/experts/load"] == [0, 1, 0, 0]
    assert row["train/moe_0/experts/dead"] == 3


def test_documents_that_each_collapse_are_balanced_only_over_the_batch():
    ids = jnp.repeat(jnp.arange(4), 3)[None]
    routing = Routing(ids[..., None], jnp.ones((1, 12, 1)), 20 * jnp.eye(4)[ids])
    context = whole(ids).replace(segments=ids + 1)
    losses = [register.balance_loss[n](routing, context) for n in ("balance", "sequence_balance")]
    assert losses == pytest.approx([1, 4])


def test_finer_experts_keep_the_size_and_the_work():
    coarse, fine = (
        abstract_model(tiny({"moe.router": "hash", "moe.granularity": g}), 11) for g in (1, 4)
    )
    assert (fine.decoder.moe_0.w_in.shape, fine.decoder.moe_0.router.k) == ((16, 16, 4), 8)
    assert model_size(fine, 16) == model_size(coarse, 16)
