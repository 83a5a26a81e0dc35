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


def program(settings):
    trainer = Trainer(tiny(settings), 11, make_mesh("data=1"))
    return trainer, jax.jit(trainer.gradients), (trainer.split(BATCH), jax.random.key(0))


def test_the_gradients_statistics_and_variables_are_the_same(monkeypatch):
    monkeypatch.setitem(register.layer._entries, "tally", Tally)
    layers = {"model.layers": "timing,(global+tally,moe)*2"}
    trainer, gradients, rest = program(layers)
    weights = trainer.init().weights
    right = gradients(weights, *rest)
    assert 0 != right[1]["decoder/tally_0/total"] != right[1]["decoder/tally_1/total"] != 0
    for method in ({"remat": "dots"}, {"scan_repeats": 2, "remat": "full"}):
        ours = program(layers | {"model": method})[1](weights, *rest)
        jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), ours, right)


def lowered(settings):
    trainer, gradients, rest = program(settings)
    return gradients.lower(trainer.layout.weights, *rest)


def test_a_deeper_stack_has_no_more_matmuls_to_compile():
    def matmuls(depth):
        return lowered({"model.layers": f"(global,ffn)*{depth}"}).as_text().count("dot_general")

    assert 0 < matmuls(5) == matmuls(12)


def test_rematerialisation_saves_memory():
    def temporaries(remat):
        settings = {"model.layers": "ffn*8", "ffn.hidden_size": 256, "model.remat": remat}
        return lowered(settings).compile().memory_analysis().temp_size_in_bytes

    assert temporaries("full") < temporaries("dots") < temporaries("none")
