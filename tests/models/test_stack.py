import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_transformer import UserError, hparams, register
from moe_transformer.core.parameters import arrays
from moe_transformer.models import Stack, abstract_model, build_model, model_size
from tests.reference.vectors import whole
from tests.tiny import tiny


def shapes(layers, **settings):
    model = abstract_model(tiny({"model.layers": layers} | settings), 11)
    return {path: array.shape for path, array in arrays(model).items()}


def test_brackets_override_one_layer_only():
    found = shapes("moe,moe[num_experts=6,hidden_sizes=(8,4)],moe[normalize=no,router=top_k]")
    assert [found[f"decoder/moe_{i}/w_in"] for i in range(3)] == [
        (4, 16, 16),
        (6, 16, 8),
        (4, 16, 16),
    ]
    assert found["decoder/moe_1/w_hidden/0"] == (6, 8, 4)
    assert "decoder/moe_2/router/w_noise" not in found


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("globl", "Did you mean global?"),
        ("moe[num_expert=2]", "Did you mean num_experts?"),
        ("moe[k=5]", "moe.k=5 is above moe.num_experts=4"),
        ("ffn(moe)", "wraps no layers"),
        ("timing+ffn", "Put a comma"),
        ("global[num_heads=3]", "num_heads=3 does not divide the width, 16"),
        ("global[key_size=3]", "even attention.key_size"),
        ("pos_emb[max_length=8]", "train.seq_len=16 is above pos_emb.max_length=8"),
    ],
)
def test_an_impossible_layer_is_refused(layers, message):
    with pytest.raises(UserError, match=re.escape(message)):
        shapes(layers)


def test_a_sum_shares_one_norm_and_one_residual():
    stack = Stack(tiny(), 16, nnx.Rngs(0), "ffn+global")
    x = jax.random.normal(jax.random.key(0), (1, 3, 16))
    h = x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)
    expected = x + stack.ffn_0(h, whole(x))[0] + stack.global_0(h, whole(x))[0]
    np.testing.assert_allclose(stack(x, whole(x))[0], expected, atol=1e-5)


def test_adding_a_layer_leaves_the_others_initial_weights_alone():
    few, more = (arrays(build_model(tiny({"model.layers": s}), 11)) for s in ("ffn", "global,ffn"))
    for path in few:
        np.testing.assert_array_equal(few[path], more[path])


def test_size_matches_a_count_by_hand():
    settings = {"model.layers": "pos_emb[max_length=16],global,moe", "model.tie_embeddings": False}
    table, attention, router, expert, norms = 128 * 16, 4 * 16 * 16, 2 * 16 * 4, 3 * 16 * 16, 3 * 16
    shared = 2 * table + 16 * 16 + attention + router + norms
    assert model_size(abstract_model(tiny(settings), 11), 10) == {
        "params_total": shared + 4 * expert,
        "params_active": shared + 2 * expert - 15 * 16,  # A token reads one of the positions.
        "flops_per_token": 2 * (table + attention + router + 2 * expert) + 4 * 10 * 16,
    }


@pytest.mark.parametrize("name", list(register.hparams))
def test_every_set_builds(name):
    size = model_size(abstract_model(hparams(name), 257), 64)
    assert 0 < size["params_active"] <= size["params_total"]


def test_the_laptop_twins_differ_by_the_routers_flops_only():
    moe = hparams("attention_lm_moe_laptop")
    dense = moe.override({"moe.dense_twin": True})
    flops = [model_size(abstract_model(c, 2048), 128)["flops_per_token"] for c in (moe, dense)]
    assert 1 < flops[0] / flops[1] < 1.01


def test_the_shakespeare_set_keeps_to_its_budget():
    config = hparams("attention_lm_moe_shakespeare")
    assert (config.data.tokenizer, config.train.seq_len) == ("bytes", 64)
    assert config.train.steps * config.train.batch_size * 64 == 1_536_000
    assert model_size(abstract_model(config, 257), 64)["params_active"] <= 900_000
