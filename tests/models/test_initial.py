import jax
import numpy as np
import pytest
from flax import nnx

from moe_transformer import Experiment, UserError, register
from moe_transformer.core.config import parse_assignments
from moe_transformer.core.parameters import arrays
from moe_transformer.core.sharding import make_mesh
from moe_transformer.models import build_model
from moe_transformer.training.trainer import Trainer
from tests.tiny import pack, tiny

BATCH = pack(*([np.arange(n, n + 16) % 11] for n in range(8)), length=16)


@pytest.mark.parametrize(
    ("name", "settings", "variance", "bound"),
    [
        ("normal", {}, 1 / 100, None),
        ("truncated", {}, 1 / 100, 2.28),
        ("uniform", {}, 1 / 100, 3**0.5),
        ("xavier", {}, 2 / 400, 3**0.5),
        ("he", {}, 2 / 100, None),
        ("variance_scaling", {"mode": "fan_out", "scale": 6}, 6 / 300, 2.28),
        ("variance_scaling", {"mode": "fan_avg", "distribution": "uniform"}, 1 / 200, 3**0.5),
    ],
)
def test_the_distribution_of_an_initialiser(name, settings, variance, bound):
    config = Experiment({"init": settings})
    w = np.asarray(register.initializer[name](config, jax.random.key(0), (100, 300), 0.1))
    assert w.var() == pytest.approx(variance, rel=0.03)
    largest = np.abs(w).max() / variance**0.5
    assert largest == pytest.approx(bound, rel=0.01) if bound else largest > 3


def test_a_rule_chooses_an_initialiser_and_each_expert_is_orthogonal():
    settings = {"init.kind": "uniform", "rules.init.moe_0/w_in": "orthogonal"}
    weights = arrays(build_model(tiny(settings), 11))
    w = np.asarray(weights["decoder/moe_0/w_in"])
    np.testing.assert_allclose(w @ w.mT, np.broadcast_to(np.eye(16), w.shape), atol=1e-5)
    assert np.abs(weights["decoder/global_0/w_q"]).max() <= (3 / 16) ** 0.5
    assert np.abs(weights["symbols/embedding"]).max() > 2.5 * 0.5 / 4  # It keeps its own.


def test_a_matrix_depends_on_its_path_and_the_seed_alone():
    small = arrays(build_model(tiny(), 11))
    more = {"model.layers": "ffn,global,moe,global", "model.tie_embeddings": False}
    large = arrays(build_model(tiny(more | {"moe.router": "top_k"}), 11))
    shared = small.keys() & large.keys()
    assert {"symbols/embedding", "decoder/moe_0/w_out", "decoder/global_0/w_o"} <= shared
    for path in shared:
        np.testing.assert_array_equal(small[path], large[path])
    other = arrays(build_model(tiny(), 11, seed=1))
    for a in (other["decoder/global_0/w_q"], large["decoder/global_1/w_q"]):
        assert (a != small["decoder/global_0/w_q"]).all()


def trainer_of_width(parametrization, width, **train):
    settings = {
        "model": {"hidden_size": width, "parametrization": parametrization, "base_width": 32},
        "model.dropout": 0,
        "moe": {"hidden_sizes": width, "router": "top_k", "num_experts": 2},
        "train": {"warmup_steps": 0, "epsilon": 1e-12, **train},
    }
    return Trainer(tiny(settings), 11, make_mesh("data=1"))


def sizes(parametrization, width, optimizer="adamw"):
    """Of each layer's output and of the logits' change, after a few steps. And the weights."""
    trainer = trainer_of_width(parametrization, width, clip_norm=0, optimizer=optimizer)

    @jax.jit
    def probe(weights):
        x, _, stats = (model := trainer.model(weights)).with_options(probe=True)(BATCH)
        return model.logits(x), [
            stats.means[f"decoder/{n}_0/output_rms"] for n in ("global", "moe")
        ]

    state = trainer.init()
    before, _ = probe(state.weights)
    for done in range(3):
        state, _ = trainer.step(state, BATCH, done)
    after, outputs = probe(state.weights)
    return np.array([*outputs, (after - before).std()]), state.weights


def test_activations_keep_their_scale_as_width_grows_under_mup_and_unit_scaling():
    narrow, _ = sizes("mup", 32)  # At the base width, the rates are the standard ones.
    (standard, _), (mup, _), (unit, weights) = (sizes(p, 384) for p in ("standard", "mup", "unit"))
    assert (standard / narrow)[:2].min() > 5
    assert (mup / narrow).min() > 0.5 and (mup / narrow).max() < 2
    np.testing.assert_allclose(unit, mup, rtol=0.02)
    for path in ("symbols/embedding", "decoder/moe_0/w_out", "decoder/global_0/w_q"):
        assert weights[path].std() == pytest.approx(1, rel=0.05)


def feature_changes(parametrization, width, optimizer):
    """By matrix, how much one step moves its outputs on the inputs that it learned from."""
    trainer = trainer_of_width(parametrization, width, weight_decay=0, optimizer=optimizer)
    before = jax.device_get(jax.tree.map(np.array, (state := trainer.init()).params))
    after = trainer.step(state, BATCH, 0)[0].params
    changes = []
    for name in ("global_0/w_v", "moe_0/w_in", "moe_0/w_out", "moe_0/router/w_logits"):
        step = np.asarray(after[f"decoder/{name}"]) - before[f"decoder/{name}"]
        fan_in, fan_out = step.shape[-2:]
        changes.append(np.linalg.norm(step, 2, (-2, -1)).mean() * (fan_in / fan_out) ** 0.5)
    return np.array(changes)


@pytest.mark.slow
def test_under_muon_and_muonh_a_step_moves_features_as_much_at_eight_times_the_width():
    narrow, standard, mup = (
        feature_changes(p, width, "muon")
        for p, width in [("mup", 32), ("standard", 256), ("mup", 256)]
    )
    assert (standard / narrow).min() > 2.4
    np.testing.assert_allclose(mup / narrow, 1, atol=0.3)
    # A batch has few tokens, so a step has a low rank, and MuonH's norm falls on few directions.
    narrow, wide = (sizes("mup", width, "muonh")[0] for width in (32, 256))
    assert (wide / narrow).min() > 0.5 and (wide / narrow).max() < 2


def test_a_unit_matrix_has_its_scale_however_it_is_read():
    standard, unit = (
        build_model(tiny({"model.parametrization": p}), 11).decoder.global_0.w_q
        for p in ("standard", "unit")
    )
    eye = jax.numpy.eye(16)
    for found in (unit[...], eye @ unit, unit * 1, unit.T.T, nnx.remat(lambda w: w[...])(unit)):
        np.testing.assert_allclose(found, standard[...], rtol=1e-5)


def test_a_pattern_that_is_given_again_is_the_last():
    config = Experiment({"rules.freeze": {"a": True, ".": True}})
    again = parse_assignments(["rules.freeze.a=1", "rules.freeze..=1", "rules.freeze.a=0"])
    assert config.override(again).rules.values("freeze", ["a", "b"]) == {"a": False, "b": True}
    assert not config.override({"rules.freeze": "{}"}).rules.freeze


def test_soft_capped_logits():
    x = 9 * np.ones((1, 1, 16), np.float32)
    free, capped = (build_model(tiny({"model.softcap": c}), 11).logits(x) for c in (None, 2))
    np.testing.assert_allclose(capped, 2 * np.tanh(free / 2), rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(
            ({f"rules.{rule}.moe_1": value}, f"rules.{rule}.moe_1 matches nothing")
            for rule, value in {"freeze": True, "l2": 1, "dtype": "bfloat16", "init": "he"}.items()
        ),
        ({"rules.freeze.(": True}, "not a regular expression"),
        ({"rules.freeze": "decoder"}, r"rules\.freeze\.PATTERN=VALUE"),
        ({"rules.freeze..": True}, "no parameter to train"),
        ({"rules.init.w_q": "hee"}, "Did you mean he"),
        ({"model.parametrization": "mup", "train.optimizer": "sgd"}, "derived for"),
        ({"train.optimizer": "muon", "train.muon_matrices": "w_z"}, "matches no matrix"),
        ({"train.patience": 2}, "need train.eval_every"),
        ({"train.milestones": "5,9"}, "milestone_fractions"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        Trainer(tiny(settings), 11, make_mesh("data=1"))
