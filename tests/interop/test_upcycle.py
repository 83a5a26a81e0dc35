import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.runs import read_metrics
from moe_transformer.runs.record import read_record
from tests.interop import stored
from tests.interop.stored import MODELS, native_run
from tests.tiny import tiny

DENSE = {"model.layers": "global,ffn", "model.dropout": 0, "moe.router": "top_k"}


@pytest.mark.parametrize(
    "settings",
    [
        {"moe.k": 1, "moe.hidden_sizes": 20, "moe.shared_size": 4}
        | {"model.layers": "global,moe,global,ffn"},
        {"moe.granularity": 3, "moe.capacity_factor": 2},
    ],
    ids=["top_1_wider_and_shared", "cut_with_room_for_all"],
)
def test_an_upcycled_model_gives_the_dense_logits(imported, tmp_path, settings):
    moe.upcycle(imported("llama"), tmp_path, settings={"moe.num_experts": 4} | settings)
    run, wanted = moe.load(tmp_path, mesh="data=1"), np.load(MODELS / "llama" / "outputs.npz")
    assert len(run.model.decoder.moe_0.w_in[...]) == 4 * run.config.moe.granularity
    np.testing.assert_allclose(stored.logits(run, wanted["ids"]), wanted["logits"], 0, 1e-4)


def test_it_starts_with_the_same_loss_and_its_experts_grow_apart(corpus, cli, tmp_path):
    dense, sparse = tmp_path / "dense", tmp_path / "sparse"
    config = tiny(DENSE | {"model.layers": "ffn[hidden_size=8,gated=false]", "train.steps": 3})
    moe.train(config, dense, problem="text_file", data=corpus, mesh="data=1")
    assert cli("upcycle", "--run-dir", dense, "--out", sparse, "--set=moe.num_experts=6")[0] == 0
    run = moe.load(sparse, mesh="data=1")
    assert run.config.model.layers == "moe[hidden_sizes=8,gated=false]"
    loss = [*read_metrics(dense)][-1]["eval/loss"]
    assert moe.evaluate(run)["loss"] == pytest.approx(loss, abs=1e-6)
    run = moe.train(run.config, sparse, mesh="expert=2")
    assert [*read_metrics(sparse)][-1]["eval/loss"] < loss
    assert len(np.unique(run.model.decoder.moe_0.w_in[...], axis=0)) == 6
    assert read_record(sparse).origin == {"upcycled": {"source": str(dense), "step": 3}}


def test_the_layer_that_predicts_further_tokens_is_upcycled_too(tmp_path):
    native_run(tmp_path / "dense", DENSE | {"train.objective": "multi_token"})
    moe.upcycle(tmp_path / "dense", tmp_path / "sparse")
    old, new = (
        moe.load(tmp_path / n, mesh="data=1").model.mtp_0.inner for n in ("dense", "sparse")
    )
    assert (new.moe_0.w_out[...] == old.ffn_0.w_out[...]).all()


def test_an_encoder_and_a_wrapped_layer_are_upcycled(tmp_path):
    layers = {"model.layers": "cross+ffn", "model.encoder_layers": "mod(ffn)"}
    native_run(tmp_path / "dense", DENSE | layers | {"model.name": "transformer_moe"})
    moe.upcycle(tmp_path / "dense", tmp_path / "sparse")
    dense, sparse = (moe.load(tmp_path / n, mesh="data=1").model for n in ("dense", "sparse"))
    old, new = dense.encoder.mod_0.inner, sparse.encoder.mod_0.inner
    assert (new.moe_0.w_out[...] == old.ffn_0.w_out[...]).all()
    assert (new.moe_0_pre.norm.scale[...] == old.ffn_0_pre.norm.scale[...]).all()
    assert (sparse.decoder.moe_0.w_in[...] == dense.decoder.ffn_0.w_in[...]).all()


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("top_k.normalize=false", "top_k.normalize=false, the upcycled run would not start"),
        ("moe.capacity_factor=3.5", "moe.capacity_factor=3.5, the upcycled run would not start"),
        ("moe.diet=true", "moe.diet=true, the upcycled run would not start"),
        ("moe.hidden_sizes=4", "moe.k=2 must be multiples of 3"),
        ("attention.rotary_base=9", "attention.rotary_base must stay 50.0"),
        ("data.tokenizer=bytes", "data.tokenizer must stay huggingface"),
        ("model.layers=(local,moe)*2", "must be (global,ffn)*2, with moe in place of some ffn"),
        ("model.layers=(global,ffn)*2", "no ffn layer"),
    ],
)
def test_settings_that_would_change_the_loss_are_refused(imported, cli, tmp_path, setting, cause):
    places = "--run-dir", imported("llama"), "--out", tmp_path / "out"
    code, _, error = cli("upcycle", *places, "--set", setting)
    assert code == 2 and cause in error and not list(tmp_path.iterdir())


def test_only_a_dense_run_is_upcycled_and_never_in_place(imported, tmp_path):
    with pytest.raises(moe.UserError, match="already has moe layers"):
        moe.upcycle(imported("qwen3_moe"), tmp_path)
    with pytest.raises(moe.UserError, match="is not empty"):
        moe.upcycle(imported("llama"), imported("llama"))
