"""Mechanisms that no family of ours has, against transformers' own modules."""

import types

import jax
import numpy as np
import pytest
from flax import nnx

from moe_transformer import Experiment, register
from moe_transformer.core.parameters import arrays, with_arrays
from moe_transformer.models.residual import Place
from tests.reference.vectors import close, whole

torch = pytest.importorskip("torch", reason="scripts/test --peers runs this")
WIDTH = 16


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "f")


def randomised(module):
    """Returns its tensors, each transposed to our layout."""
    torch.manual_seed(0)
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    floats = {name: a.data.normal_(0, 0.4) for name, a in tensors.items() if a.is_floating_point()}
    return {name: (a.mT if a.ndim > 1 else a).numpy() for name, a in floats.items()}


def holding(module, weights):
    assert arrays(module, nnx.Param).keys() <= weights.keys() <= arrays(module).keys()
    return with_arrays(module, arrays(module) | jax.device_put(weights))


def test_hyper_connections_are_deepseek_v4s():
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

    theirs = v4.DeepseekV4Config(hidden_size=WIDTH, hc_mult=3)
    block, head = v4.DeepseekV4HyperConnection(theirs), v4.DeepseekV4HyperHead(theirs)
    config, streams, y = (
        Experiment({"hyper.streams": 3}),
        normal(2, 5, 3, WIDTH),
        normal(2, 5, WIDTH),
    )

    def rule(module, prefix, *, writes):
        own = register.residual["hyper"](config, WIDTH, nnx.Rngs(0), Place(0, 1, writes))
        tensors, names = randomised(module), {"w_mix": "fn", "b_mix": "base", "scales": "scale"}
        return holding(own, {path: tensors[prefix + name] for path, name in names.items()})

    ours, last = rule(block, "", writes=True), rule(head, "hc_", writes=False)
    post, comb, read = (a.detach().numpy() for a in block(torch.tensor(streams)))
    prepared = ours.prepare(streams, whole(y))
    close(ours.read(prepared, whole(y)), read)
    close(ours.write(prepared, y, whole(y)), post[..., None] * y[:, :, None] + comb.mT @ streams)
    close(
        last.read(last.prepare(streams, whole(y)), whole(y)), head(torch.tensor(streams)).detach()
    )


def test_latent_experts_are_nemotron_hs():
    from transformers.models.nemotron_h import modeling_nemotron_h as nemotron

    sizes = {"moe_intermediate_size": 6, "moe_shared_expert_intermediate_size": 10}
    sizes |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_latent_size": 4}
    theirs = nemotron.NemotronHMoE(nemotron.NemotronHConfig(hidden_size=WIDTH, **sizes))
    names = {"w_in": "experts.up_proj", "w_out": "experts.down_proj"}
    names |= {"w_latent_in": "fc1_latent_proj.weight", "w_latent_out": "fc2_latent_proj.weight"}
    names |= {"router/w_logits": "gate.weight", "router/bias": "gate.e_score_correction_bias"}
    names |= {"shared/w_in": "shared_experts.up_proj.weight"}
    names |= {"shared/w_out": "shared_experts.down_proj.weight"}
    settings = {"hidden_sizes": 6, "shared_size": 10, "num_experts": 8, "k": 3, "latent_size": 4}
    settings |= {"router": "sigmoid", "activation": "relu2", "gated": False}
    ours = register.layer["moe"](Experiment({"moe": settings}), WIDTH, nnx.Rngs(0))
    tensors, x = randomised(theirs), normal(2, 9, WIDTH)
    ours = holding(ours, {path: tensors[name] for path, name in names.items()})
    np.testing.assert_allclose(ours(x, whole(x))[0], theirs(torch.tensor(x)).detach(), 1e-5, 1e-4)


def test_what_ngram_does_with_its_rows_is_what_qwen4_does():
    """The two hash differently, so both are given our rows."""
    from transformers.models.qwen4_moe import modeling_qwen4_moe as qwen

    sizes = {"hidden_size": WIDTH, "hc_count": 1, "ple_embed_dim": 12, "ple_conv_kernel_size": 3}
    sizes |= {"ngram_size": 3, "heads_per_ngram": 2, "ngram_vocab_size_base": 9, "vocab_size": 9}
    sizes |= {"make_ngram_vocab_size_divisible_by": 1, "seed": 0, "eos_token_id": 0}
    theirs = qwen.Qwen4MoeTextPLELayer(types.SimpleNamespace(**sizes, rms_norm_eps=1e-6), 0, 0)
    tensors, table, x = randomised(theirs), normal(4 * 7, 3), normal(2, 11, WIDTH)
    norms = {"q_norm": "norm_query", "k_norm": "norm_key", "conv_norm": "norm_conv"}
    weights = {f"{ours}/scale": 1 + tensors[f"{own}.weight"] for ours, own in norms.items()}
    weights |= {"w_k": tensors["key_proj.weight"], "w_v": tensors["value_proj.weight"]}
    weights |= {"taps": tensors["conv1d.weight"][..., 0].T, "table": table}
    config = Experiment({"ngram": {"rows": 7, "size": 3, "kernel": 3}})
    ours = holding(register.layer["ngram"](config, WIDTH, nnx.Rngs(0)), weights)
    context = whole(x, tokens=np.random.default_rng(0).integers(9, size=(2, 11)))
    found = table[np.asarray(ours.rows(context, np.zeros((2, 2), "u4"))[0])].reshape(2, 11, -1)
    theirs.ple_embedding.forward = lambda *_: torch.tensor(found)
    close(ours(x, context)[0], theirs(torch.tensor(x), None, None).detach())
