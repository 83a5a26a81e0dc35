"""Every built-in keeps the promises. Registering a layer or a router adds it here."""

import pytest

from moe_transformer import check, register
from tests.bodies import body_config
from tests.tiny import tiny

SMALL = {
    "model.hidden_size": 16,
    "attention.num_heads": 2,
    "attention.dropout": 0.1,
    "attention.tile": 4,
    "local.window": 4,
    "local_2d.block_height": 2,
    "local_2d.block_width": 2,
    "local_2d.flange_height": 1,
    "local_2d.flange_width": 1,
    "local_2d.image_width": 4,
    "lsh.num_buckets": 2,
    "mla": {"kv_rank": 6, "rotary_size": 4},
    "gated_delta": {"num_heads": 2, "chunk": 4, "kernel": 3},
    "kda": {"num_heads": 2, "chunk": 4, "kernel": 3},
    "ngram": {"rows": 16, "size": 4, "kernel": 2},
    "expert_attention.num_experts": 3,
    "conv.dilation": 2,
    "sepconv_ffn": {"hidden_size": 8, "first_kernel": 2, "second_kernel": 3, "dropout": 0.1},
    "conv_block": {"filter_size": 8, "small_kernel": 2, "large_kernel": 2, "dropout": 0.1},
    "grid": {"width": 3, "height": 2, "kernel": 2},
    "lconv": {"kernel": 3, "dropout": 0.1},
    "lstm": {"hidden_size": 8, "dropout": 0.1},
    "ffn.hidden_size": 16,
    "ffn.dropout": 0.1,
    "moe.num_experts": 4,
    "moe.hidden_sizes": 16,
}

ALL_MECHANISMS = {
    "model.layers": "ngram,kda,mla[index_top_k=3,index_size=6,dropout=0],moe",
    "model.residual": "hyper",
    "moe": {"router": "quantile", "latent_size": 8, "losses.global_balance": 0.01},
    "train.optimizer": "muonh",
}


def built_in(registry):
    return [name for name in registry if registry[name].__module__.startswith("moe_transformer.")]


def require_clean(report):
    """Stricter than `assert_ok`: no break is declared in vain, and no weight is left unused."""
    report.assert_ok()
    assert {f.result for f in report.promises.values()} <= {"kept", "declared"}, str(report)
    assert "no effect" not in report.promises["alive"].detail, str(report)


# The routers' cases cover `moe`.
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        pytest.param(kind, name, marks=[] if name in ("global", "top_k") else [pytest.mark.slow])
        for kind in ("layer", "router")
        for name in built_in(getattr(register, kind))
        if name != "moe"
    ],
)
def test_a_built_in_keeps_its_promises(kind, name):
    require_clean(check(**{kind: name}, settings=SMALL))


@pytest.mark.parametrize(
    "layers",
    [
        "local[band=block,flange=0,sink=learned,qk_norm=yes,softcap=3]",
        "compressed[reduction=mean],compressed[reduction=attention,activation=silu]",
        "lsh[capacity=4,rounds=2,num_kv_heads=1,keys_as_values=yes,value_norm=yes,rotary_fastest=0.5]",
        "grouped[capacity=4,keep=earliest,num_kv_heads=1]",
        "expert_attention[expand=2,expanded_size=8,k=1]",
        "mla[q_rank=6,bias=all,gate=yes,rotary_interleaved=yes,rotary_scaling=yarn,rotary_factor=4]",
        "mla[index_top_k=3,index_size=6,dropout=0,q_rank=6]",
        "local[bias=qkv,gate=yes,rotary_share=0.5,qk_clip=3],gated_delta[num_key_heads=1]",
    ],
)
@pytest.mark.slow
def test_the_other_forms_of_attention_keep_them(layers):
    require_clean(check(layer=layers, settings=SMALL))


@pytest.mark.parametrize(
    "layers",
    [
        "lconv[normalization=batch],lstm[bidirectional=yes]",
        "lconv[normalization=group],lstm[layer_norm=yes,multiplicative=yes],pool2d[pool=mean]",
        "attention_lstm[score=coverage],attention_lstm[score=recurrent],ffn[blocks=2,tasks=2]",
    ],
)
@pytest.mark.slow
def test_the_other_forms_of_the_other_layers_keep_them(layers):
    require_clean(check(layer=layers, settings=SMALL))


@pytest.mark.slow
def test_the_options_of_experts_keep_them():
    layer = "moe[capacity_factor=0.5,shared_size=8,granularity=2,diet=true]"
    layer += (
        ",moe[bias=yes,swiglu_limit=1,shared_size=8,shared_gate=yes,top_k.bias=yes,num_groups=2]"
    )
    layer += ",moe[branch_norms=yes,shared_size=8,expert_scales=yes]"
    report = check(layer=layer, settings=SMALL | {"train.seq_len": 16})
    require_clean(report)
    assert [n for n, f in report.promises.items() if f.result != "kept"] == ["packing_blind"]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (kind, name)
        for kind in ("residual", "optimizer", "objective")
        for name in built_in(getattr(register, kind))
        if name != "add"  # Every other case has it.
    ],
)
@pytest.mark.slow
def test_a_part_of_the_step_keeps_its_promises(kind, name, request):
    settings = {"attention.tile": 4, "hyper.streams": 2, "attention_residual.groups": 2}
    if name == "distill":
        settings["distill.teacher"] = str(request.getfixturevalue("trained").directory)
    report = check(**{kind: name}, settings=settings)
    assert {finding.result for finding in report.promises.values()} == {"kept"}, str(report)


MODELS = {
    "all mechanisms": ALL_MECHANISMS,
    "modern": {"model.layers": "global[num_kv_heads=1,value_size=6,mode=blockwise],ffn"},
    "classic": {
        "model.layers": "timing,pos_emb,global[rotary=no],ffn[gated=no]+moe[hidden_sizes=(8,8)]",
        "model.preprocess": "none",
        "model.postprocess": "dan",
        "model.tie_embeddings": False,
        "norm.kind": "layer",
    },
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_a_whole_model_keeps_the_promises(name):
    require_clean(check(hparams=tiny(SMALL | MODELS[name])))


@pytest.mark.parametrize("name", ["aligned", "transformer_moe", "image_transformer"])
@pytest.mark.slow
def test_the_other_bodies_keep_them(name):
    report = check(hparams=body_config(name).override(SMALL))
    report.assert_ok()
    refused = {promise for promise, found in report.promises.items() if found.result != "kept"}
    assert refused == ({"causal", "cached_equals_full"} if name == "aligned" else set())
