"""The checker catches a planted fault in a residual rule, an optimizer or an objective."""

import itertools

import jax
import jax.numpy as jnp
import optax
import pytest

from moe_transformer import check, register
from moe_transformer.experiments.checker import promises
from moe_transformer.layers import Stats
from moe_transformer.models.residual import Add

_MADE, _TRACED = itertools.count(1), itertools.count(1)


def couples_layers(config):
    return optax.clip_by_global_norm(1e-3)


def remembers_outside_its_state(config):
    return optax.scale(next(_MADE))


def counts_devices(config):
    def scaled(grads, _):
        return optax.tree.scale(max(jax.sharding.get_abstract_mesh().size, 1), grads)

    return optax.stateless(scaled)


def _nats(model, batch, key):
    logits = model.logits(model(batch, key=key)[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])


def reads_padding(config, model, batch, key):
    return _nats(model, batch, key).mean(), Stats()


def divides_by_slots(config, model, batch, key):
    return (_nats(model, batch, key) * batch["weights"]).mean(), Stats()


def sums(config, model, batch, key):
    return (_nats(model, batch, key) * batch["weights"]).sum(), Stats()


class CountsTraces(Add):
    def write(self, stream, y, context):
        return stream + y / next(_TRACED)


class LooksAhead(Add):
    def read(self, stream, context):
        return stream + jnp.roll(stream, -1, 1)


@pytest.mark.parametrize(
    ("setting", "part", "promise", "words"),
    [
        ("train.optimizer", couples_layers, "stacking_blind", "when repeated layers were stacked"),
        ("train.optimizer", remembers_outside_its_state, "resumes", "when it was resumed after"),
        ("train.optimizer", counts_devices, "mesh_blind", "changed on the mesh"),
        ("train.objective", reads_padding, "padding_blind", "when the padding's content did"),
        ("train.objective", divides_by_slots, "padding_blind", "rows of 16 were padded to 24"),
        ("train.objective", sums, "accumulation_blind", "the loss changed under train.accumulate"),
        ("model.residual", CountsTraces, "stacking_blind", "when repeated layers were stacked"),
        ("model.residual", LooksAhead, "causal", "position 0 changed when token 1 did"),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_is_caught(monkeypatch, setting, part, promise, words):
    def only(table):
        return {name: test for name, test in table.items() if name == promise}

    kind = setting.partition(".")[2]
    monkeypatch.setitem(getattr(register, kind).plug_ins, "planted", part)
    monkeypatch.setitem(promises.STEP_PROMISES, setting, only(promises.STEP_PROMISES[setting]))
    monkeypatch.setattr(promises, "PROMISES", only(promises.PROMISES))
    report = check(**{kind: "planted"})
    assert not report.ok and words in report.promises[promise].detail, str(report)
