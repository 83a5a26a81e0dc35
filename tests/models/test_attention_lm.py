"""The promises of docs/architecture.md, on whole models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_transformer.models import build_model
from moe_transformer.parameters import arrays
from tests.tiny import pack, tiny

CONFIGS = {
    "modern": {"model.layers": "global[num_kv_heads=1,value_size=6],moe[router=top_k],ffn"},
    "classic": {
        "model.layers": "timing,pos_emb,global[rotary=no],ffn[gated=no]+moe[hidden_sizes=(8,8)]",
        "model.preprocess": "none",
        "model.postprocess": "dan",
        "model.tie_embeddings": False,
        "norm.kind": "layer",
    },
}
A, B = [1, 5, 2, 9, 4, 4, 7], [3, 8, 6]


@pytest.fixture(scope="module", params=CONFIGS)
def settings(request):
    return CONFIGS[request.param]


@pytest.fixture(scope="module")
def model(settings):
    return jax.jit(lambda: build_model(tiny(settings), 11))()


@jax.jit
def run(model, batch, state=None):
    x, state, stats = model(batch, state)
    return model.logits(x), state, stats


def close(a, b):
    np.testing.assert_allclose(a, b, atol=1e-5)


def test_a_later_token_changes_no_earlier_output(model):
    a, b = run(model, pack([A], [[*A[:4], 10, *A[5:]]], length=12))[0]
    close(a[:4], b[:4])
    assert np.abs(a[5] - b[5]).max() > 1e-3


def test_packing_and_companions_change_no_output(model):
    alone = run(model, pack([A], [B], length=12))[0]
    packed = run(model, pack([B, A], [], length=12))[0]
    close(packed[0, :10], np.concatenate([alone[1, :3], alone[0, :7]]))


def test_padding_changes_no_statistic(model):
    padded = pack([A], [], length=12)
    padded["tokens"] = np.where(padded["segments"], padded["tokens"], 9)
    jax.tree.map(close, run(model, padded)[2], run(model, pack([A], length=7))[2])


def test_prefill_and_steps_give_the_full_pass(model):
    full = run(model, pack([A], [A[::-1]], length=12))[0]
    prompts, lengths = pack([A[:4]], [A[::-1][:1]], length=5), np.array([4, 1])
    logits, state, _ = run(model, prompts, model.init_state(prompts, 8))
    close(logits[0, :4], full[0, :4])
    for _ in range(3):
        step = pack([[A[lengths[0]]]], [[A[::-1][lengths[1]]]], length=1)
        logits, state, _ = run(model, step | {"positions": lengths[:, None]}, state)
        close(logits[:, 0], full[[0, 1], lengths])
        lengths = lengths + 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_parameter_gets_a_gradient(settings, dtype):
    def loss(model):
        x, _, stats = model(pack([A, B], length=12), key=jax.random.key(0))
        assert x.dtype == dtype
        return jax.nn.log_softmax(model.logits(x))[..., 0].sum() + sum(stats.losses.values())

    config = tiny(settings | {"model.dtype": dtype})
    grads = jax.jit(lambda: jax.grad(loss)(build_model(config, 11)))()
    for path, grad in arrays(grads, nnx.Param).items():
        assert grad.dtype == jnp.float32
        assert np.isfinite(grad).all() and np.any(grad), path
