import functools
import re

import jax
import numpy as np
import pytest

from moe_transformer import UserError
from moe_transformer.core import sharding
from moe_transformer.core.sharding import MESH_AXES, make_mesh
from moe_transformer.training.trainer import Trainer
from tests.tiny import gradients, pack, tiny

BATCH = pack(*([range(1, 1 + n), range(3, 8)] for n in range(1, 9)), length=16)
MODEL = {
    "model.layers": "timing,pos_emb,global,moe,local[window=3,tile=2],ffn",
    "attention.dropout": 0.1,
    "moe.num_experts": 8,
}


@functools.cache
def on(mesh):
    return gradients(Trainer(tiny(MODEL), 11, make_mesh(mesh)), BATCH)


@pytest.mark.parametrize(
    "mesh",
    [
        *(pytest.param(f"{axis}=8", marks=pytest.mark.slow) for axis in MESH_AXES[1:]),
        "data=2,expert=4",
        "fsdp=2,tensor=2,context=2",
    ],
)
def test_loss_and_gradients_agree_across_meshes_with_noise_and_dropout(mesh):
    check = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6)
    jax.tree.map(check, on(mesh), on("data=1"))


def test_weights_and_their_moments_are_created_sharded():
    state = Trainer(tiny(), 11, make_mesh("fsdp=2,expert=2,tensor=2")).init()
    for tree in (state.weights, state.optimizer["direction"].mu):
        assert tree["decoder/moe_0/w_in"].addressable_shards[0].data.shape == (2, 8, 8)


@pytest.mark.parametrize(
    ("mesh", "settings", "message"),
    [
        ("data=16", {}, "needs 16 devices, and JAX sees 8"),
        ("experts=2", {}, "Did you mean expert?"),
        ("data=2,data=4", {}, "names an axis twice"),
        ("data=2", {"train.batch_size": 1}, "or --mesh tensor=2."),
        ("data=0", {}, "whole number from 1"),
        ("data=3", {}, "8 sequences does not divide over --mesh data=3"),
        ("expert=4", {"moe.num_experts": 6}, "(6) does not divide over --mesh expert=4"),
        ("expert=4,tensor=2", {"moe.num_experts": 6}, "or --mesh data=2,expert=2,tensor=2."),
        ("data=4,expert=4", {}, "Use --mesh data=2,expert=4,"),
    ],
)
def test_an_impossible_mesh_is_refused_with_its_numbers(mesh, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        Trainer(tiny(settings), 11, make_mesh(mesh))


@pytest.mark.parametrize(
    ("text", "crosses"),
    [("expert=4,context=2", False), ("fsdp=2,expert=2,tensor=2", False), ("expert=8", True)],
)
def test_experts_and_tensors_stay_within_a_host_if_they_can(text, crosses, caplog):
    class Card:
        platform, device_kind = "gpu", "any"

        def __init__(self, number):
            self.id, self.slice_index = number, number % 2

    grid = sharding._grid(sharding.mesh_sizes(text, 8), [*map(Card, range(8))])
    hosts = np.vectorize(lambda card: card.slice_index)(grid)
    assert np.ptp(hosts, axis=(3, 4)).any() == crosses == ("slow links" in caplog.text)
