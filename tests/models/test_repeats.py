"""Scanning and rematerialisation change how a stack is computed, and nothing else."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_transformer import register
from moe_transformer.layers import Layer, Stats
from moe_transformer.models.repeats import find_repeats
from moe_transformer.sharding import make_mesh
from moe_transformer.training.step import Trainer
from tests.tiny import pack, tiny

BATCH = pack(*([range(1, 1 + n), range(3, 8)] for n in range(1, 9)), length=16)


@pytest.mark.parametrize(
    ("blocks", "runs"),
    [
        ("abab", "a b a b"),
        ("tababababc", "t ab,ab,ab,ab c"),
        ("aaabaaabaaab", "aaab,aaab,aaab"),
        ("aaabbb", "a,a,a b,b,b"),
        ("abababa", "ab,ab,ab a"),
    ],
)
def test_finding_repeats(blocks, runs):
    found = (",".join(blocks[r.start : r.stop] for r in run) for run in find_repeats(blocks, 3))
    assert " ".join(found) == runs


class Tally(Layer):
    """Has a variable that training updates, to a value of its own in each repeat."""

    def __init__(self, config, width, rngs):
        self.total = nnx.Variable(jnp.zeros(()))

    def __call__(self, x, context, state=None):
        self.total[...] += x.mean()
        return x, state, Stats()


@pytest.mark.parametrize("optimizer", list(register.optimizer))
def test_the_state_and_the_statistics_after_two_steps_are_the_same(monkeypatch, optimizer):
    monkeypatch.setitem(register.layer._entries, "tally", Tally)
    layers = {"model.layers": "timing,(global+tally,moe)*2,ffn*3", "train.optimizer": optimizer}

    def after(method, mesh):
        trainer = Trainer(tiny(layers | {"model": method, "train.epsilon": 1}), 11, make_mesh(mesh))
        state = trainer.init()
        for done in range(2):
            state, stats = trainer.step(state, BATCH, done)
            state = trainer.unfolded(state)
        assert jax.tree.structure(state) == jax.tree.structure(trainer.layout)
        with jax.set_mesh(trainer.mesh):
            outputs = jax.jit(lambda model: model(BATCH)[0])(trainer.model(state.weights))
        return jax.device_get((state, stats, outputs))

    right = after({}, "data=1")
    weights = right[0].weights
    assert 0 != weights["decoder/tally_0/total"] != weights["decoder/tally_1/total"] != 0
    remat, mesh = ("full", "fsdp=2") if optimizer == "adamw" else ("dots", "data=1")
    ours = after({"scan_repeats": 2, "remat": remat}, mesh)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-5), ours, right)


def lowered(settings):
    trainer = Trainer(tiny(settings), 11, make_mesh("data=1"))
    return trainer.jitted_step.lower(trainer.folded_layout, trainer.split(BATCH), 0)


def test_a_deeper_stack_has_no_more_to_compile():
    def lines(depth):
        return lowered({"model.layers": f"(global,ffn)*{depth}"}).as_text().count("\n")

    assert lines(5) == lines(12)


def test_rematerialisation_saves_memory():
    def temporaries(remat):
        settings = {"model.layers": "ffn*8", "ffn.hidden_size": 256, "model.remat": remat}
        return lowered(settings).compile().memory_analysis().temp_size_in_bytes

    assert temporaries("full") < temporaries("dots") < temporaries("none")
