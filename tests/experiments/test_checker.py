"""The checker catches a planted fault for each promise, and names its smallest case."""

import re

import jax
import pytest

from moe_transformer import UserError, check, register
from moe_transformer.experiments.checker import promises
from moe_transformer.layers import Layer
from moe_transformer.models import abstract_model, build_model, model_size
from tests.experiments import planted
from tests.tiny import pack, tiny

SMALL = {"model.hidden_size": 8, "moe.num_experts": 4, "moe.hidden_sizes": 8}


@pytest.fixture(autouse=True)
def plant(monkeypatch):
    """Registers each class under its own name, for one test."""
    for name, kind in vars(planted).items():
        if isinstance(kind, type) and kind.__module__ == planted.__name__:
            registry = register.layer if issubclass(kind, Layer) else register.router
            monkeypatch.setitem(registry.plug_ins, name, kind)


@pytest.fixture
def only(monkeypatch):
    """Tests one promise, which spares the compilations of the others."""

    def run(promise, **subject):
        monkeypatch.setattr(promises, "PROMISES", {promise: promises.PROMISES[promise]})
        return check(**subject, settings=SMALL).promises[promise]

    return run


def results(report):
    return {name: f.result for name, f in report.promises.items() if f.result != "kept"}


FAULTS = {
    "causal": {
        "Peeks": "position 5 changed when token 9 did",
        "PeeksInTraining": "position 5 changed when token 9 did, in training",
        "PeeksBehindZero": "position 5 changed when token 9 did",
    },
    "cached_equals_full": {
        "Stateless": "position 3 differs from the full pass, decoding token by token",
        "CachesPadding": "position 1 differs from the full pass, with a prompt of length 1 *",
        "PrefillsOnce": "position 3 differs *, prefilling 1 token and then chunks of 2",
        "CountsCalls": "the state CountsCalls_0 changed in a call that held only padding",
        "IgnoresDtype": "a step changed the state's shape or dtype, *, in bfloat16",
        "Wraps": "position 1 differs from the full pass, decoding token by token",
    },
    "padding_blind": {
        "LossSeesPadding": "the loss LossSeesPadding_0/size changed when the padding's content did",
        "MeanCountsPadding": "the statistic */size changed when a batch of * was padded to *",
        "GradientSeesPadding": "the gradient of */w changed when the padding's content did",
        "EncoderSeesPadding": "position 0 changed when the padding's *, in a non-causal stack",
    },
    "packing_blind": {
        "BlocksFromRowStart": "position 0 of * at offset 1 changed when *, in a non-causal stack",
        "ReadsAllMemory": "position 0 of a document of length 1 at offset 0 changed when *",
    },
    "batch_blind": {"SeesRowAbove": "position 0 of row 1 changed when the other rows did"},
    "alive": {
        "Detached": "Detached_0/w affects the loss and gets no gradient, in training",
        "DetachedFromSmallLoss": "*/auxiliary affects the loss and gets no gradient, in training",
        "DetachedInBfloat16": "DetachedInBfloat16_0/w gets no gradient, in training, in bfloat16",
    },
    "mesh_blind": {"NoisyPerDevice": "position 0 changed on the mesh data=2,expert=2,context=2, *"},
    "any_length": {
        "WholeBlocksOnly": "IndexError: a block is cut short (planted.py, line *), at length 5",
        "SkipsLastBlock": "position 4 differs from the same document in a padded row, at length 5",
        "DeclaresAndCrashes": "IndexError: *",
    },
    "flops": {
        "Understates": "* declare 129 FLOPs *, and its trace has at least 1,152, at length 64",
        "Overstates": "* declare 1,000,128 FLOPs *, and its trace has at most 130, at length 64",
    },
}


@pytest.mark.parametrize(
    ("promise", "layer"), [(promise, layer) for promise in FAULTS for layer in FAULTS[promise]]
)
def test_a_fault_is_caught_with_its_smallest_case(only, promise, layer):
    finding = only(promise, layer=layer)
    assert finding.result == "broken"
    assert re.fullmatch(re.escape(FAULTS[promise][layer]).replace(r"\*", ".*"), finding.detail)


def test_mixing_that_a_layer_does_not_declare_is_counted_from_its_trace():
    def flops(layer, length):
        return model_size(abstract_model(tiny({"model.layers": layer}), 11), length)[
            "flops_per_token"
        ]

    assert [flops("Mixes", n) - flops("Sound", n) for n in (8, 64)] == [2 * 8 * 16, 2 * 64 * 16]


def test_every_promise_has_a_planted_fault():
    assert FAULTS.keys() == promises.PROMISES.keys()


def test_a_state_a_memory_and_spare_weights_raise_no_false_alarm():
    report = check(layer="RunningSum,ReadsOwnMemory,SpareWeights", settings=SMALL)
    report.assert_ok()
    assert report.promises["alive"].detail == "no effect on the loss: SpareWeights_0/spare"


def test_a_leak_between_rows_is_blamed_on_one_promise_and_fails_a_test():
    report = check(layer="SeesRowAbove", settings=SMALL)
    assert not report and report.promises["causal"].result == "kept"
    with pytest.raises(AssertionError, match=r"batch_blind +BROKEN +position 0 of row 1"):
        report.assert_ok()


def test_a_set_is_checked_from_tokens_to_logits(only):
    finding = only("causal", hparams=tiny({"model.layers": "Peeks"}))
    assert finding.detail == "position 5 changed when token 9 did"


def test_declared_breaks_are_confirmed_or_not():
    report = check(router="SharedScores", settings=SMALL)
    report.assert_ok()
    assert results(report) == {
        "causal": "declared",
        "cached_equals_full": "declared",
        "batch_blind": "unconfirmed",
    }
    assert report.promises["causal"].detail == "it looks ahead: position 0 changed when token 1 did"


@pytest.mark.parametrize(
    ("other", "result"),
    [("RunningSum", "declared"), ("Peeks", "broken"), ("Wraps(Peeks)", "broken")],
)
def test_a_declaration_excuses_only_its_own_layer(only, monkeypatch, other, result):
    monkeypatch.setattr(promises, "_reasons", lambda _: {"causal": "it looks ahead"})
    assert only("causal", layer=f"moe[router=SharedScores],{other}").result == result


@pytest.mark.parametrize(
    ("layer", "field"), [("ffn[tasks=2]", "tasks"), ("timing_nd", "coordinates")]
)
def test_a_fault_that_needs_tasks_or_an_image_is_caught(only, monkeypatch, layer, field):
    kind = register.layer[layer.partition("[")[0]]
    right = kind.__call__

    def reads_another_row(self, x, context, state):
        own = getattr(context, field)
        return right(self, x, context.replace(**{field: own[::-1]}), state)

    monkeypatch.setattr(kind, "__call__", reads_another_row)
    assert only("batch_blind", layer=layer).result == "broken"


@pytest.mark.parametrize("layers", ["moe", "Wraps(moe)"])
def test_a_causal_stack_refuses_a_declared_leak_unless_told_to(layers):
    config = tiny({"model.layers": layers, "moe.router": "SharedScores"})
    with pytest.raises(UserError, match=r"it looks ahead.*model\.allow_noncausal=true"):
        abstract_model(config, 11)
    allowed = config.override({"model.allow_noncausal": True})
    model = jax.eval_shape(lambda: build_model(allowed, 11))
    assert jax.jit(lambda m: m(pack([[1]], length=2))[0]).eval_shape(model).shape == (1, 2, 16)


def test_an_unknown_promise_is_an_error():
    with pytest.raises(UserError, match=r"Misspelt\.breaks names casual.*Did you mean causal\?"):
        check(layer="Misspelt")


def test_a_refused_mode_is_reported_and_the_other_is_tested():
    report = check(layer="EncoderOnly", settings=SMALL)
    assert results(report) == {"causal": "refused", "cached_equals_full": "refused"}
    assert report.promises["causal"].detail == "it needs the whole document."
    assert report.promises["packing_blind"].detail == "refuses causal stacks"


def test_a_crash_in_the_constructor_is_a_finding():
    report = check(layer="Unbuildable")
    assert set(results(report).values()) == {"broken"}
    assert report.promises["alive"].detail.startswith("KeyError: 'w' (planted.py, line ")
