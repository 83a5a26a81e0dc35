"""published.jsonl has the settings of released models, and their stated sizes.

Of a tower it keeps only a few keys, and the size is that of the language model.
"""

import copy
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.core.weights import format_of
from moe_transformer.interop import Tensor
from moe_transformer.interop.describing import describe
from moe_transformer.interop.files import Repository, write_tensors
from moe_transformer.interop.hf_config import experiment
from moe_transformer.interop.quantization import dequantized
from moe_transformer.interop.shape import read_shape
from moe_transformer.interop.tensors import places
from moe_transformer.models import abstract_model, model_size
from moe_transformer.runs import read_metrics
from moe_transformer.runs.deferred import Deferred
from tests.interop import stored
from tests.interop.stored import MODELS, copy_of

ROWS = [*map(json.loads, Path(__file__).with_name("published.jsonl").read_text().splitlines())]


def size(config):
    return model_size(abstract_model(config, config.data.vocab_size), 128)


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["name"])
def test_a_published_config_has_its_size_and_comes_back(row):
    family, shape = read_shape(row["config"])
    config = experiment(family, shape)
    assert size(config)["params_total"] == pytest.approx(row["billions"] * 1e9, rel=0.01)
    known = {"vocab_size": shape.vocab_size, "model_type": family.model_type}
    assert describe(config, known, [2])[0].model_type == family.model_type


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma-4", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input=256 is not"),
        ("gemma-4", {"num_kv_shared_layers": 2}, "num_kv_shared_layers=2 is not"),
        ("gemma-4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention="),
        ("gemma-4", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config="),
        ("gemma-4", {"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters="),
        ("gemma-4", {"top_k_experts": None}, "top_k_experts=null should be"),
        ("GLM-5", {"index_topk_freq": 4}, "index_topk_freq=4 is not"),
        ("GLM-5", {"indexer_types": ["full", "shared"] * 39}, "indexer_types="),
        ("GLM-5", {"q_lora_rank": None}, "needs an index_topk and a q_lora_rank"),
        ("GLM-4.7", {"mlp_layer_types": ["dense"]}, "must have 47 entries"),
        ("MiniMax", {"attn_type_list": [0] * 62}, "attn_type_list="),
        ("Kimi-Linear", {"mla_use_nope": False}, "mla_use_nope=false is not"),
        ("Kimi-Linear", {"linear_attn_config": {"gate_lower_bound": -5}}, "linear_attn_config="),
        ("Qwen3.5", {"attn_output_gate": False}, "attn_output_gate=false is not"),
    ],
)
def test_what_a_family_lacks_is_refused_by_name(name, changes, message):
    keys = copy.deepcopy(next(row["config"] for row in ROWS if row["name"].startswith(name)))
    keys.get("text_config", keys).update(changes)
    with pytest.raises(moe.UserError, match=message):
        read_shape(keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "billions"), [("deepseek_v3", 671), ("qwen3_next_80b_a3b", 80), ("gpt_oss_20b", 20.9)]
)
def test_a_published_set_has_its_size_and_its_family(name, billions):
    assert size(config := moe.hparams(name))["params_total"] == pytest.approx(billions * 1e9, 0.01)
    assert name.startswith(describe(config, {"vocab_size": 9}, [2])[0].model_type)


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_next", "gpt_oss"])
def test_a_laptop_set_has_its_family_and_the_usual_active_size(name):
    config, usual = (moe.hparams(f"{own}_laptop") for own in (name, "attention_lm_moe"))
    assert size(config)["params_active"] == pytest.approx(size(usual)["params_active"], rel=0.01)
    plain = config.override({"model.scale_embeddings": False})
    assert describe(plain, {"vocab_size": 9}, [2])[0].model_type == name


def rewritten(name, folder, change, **config):
    """Returns its tensors from before `change`, which edits them in place."""
    source = copy_of(name, folder, **config)
    before = {key: own.read() for key, own in Repository(source).tensors().items()}
    change(after := dict(before))
    write_tensors(source, {key: Deferred.of(array) for key, array in after.items()}, 10**9)
    return before


def test_fp8_with_short_blocks_and_a_further_layer_imports(tmp_path):
    name, rng = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight", np.random.default_rng(0)
    codes, scales = (
        rng.normal(0, 50, (14, 16)).astype(ml_dtypes.float8_e4m3fn),
        rng.random((4, 3), "f"),
    )

    def quantise(tensors):
        tensors |= {name: codes, f"{name}_scale_inv": scales, "model.layers.2.enorm.weight": scales}

    how = {"quant_method": "fp8", "weight_block_size": [4, 6]}
    rewritten("deepseek_v3", tmp_path / "model", quantise, quantization_config=how)
    moe.import_hf(tmp_path / "model", tmp_path / "run")
    moe.export_hf(tmp_path / "run", tmp_path / "out")
    wanted = codes.astype("f") * np.kron(scales, np.ones((4, 6), "f"))[:14, :16]
    assert (stored.tensors(tmp_path / "out")[name] == wanted.astype(ml_dtypes.bfloat16)).all()
    stored.edit_json(tmp_path / "model/config.json", {"quantization_config": ...})
    with pytest.raises(moe.UserError, match=r"Left over: .*weight_scale_inv"):
        moe.import_hf(tmp_path / "model", tmp_path / "other")


def test_mxfp4_imports(tmp_path):
    name = "model.layers.1.mlp.experts.down_proj"

    def quantise(tensors):
        del tensors[name]
        tensors[f"{name}_blocks"] = np.full((4, 16, 2, 3), 0xF3, "u1")
        tensors[f"{name}_scales"] = np.tile(np.array([127, 125], "u1"), (4, 16, 1))

    rewritten(
        "gpt_oss", tmp_path / "model", quantise, quantization_config={"quant_method": "mxfp4"}
    )
    moe.import_hf(tmp_path / "model", tmp_path / "run")
    found = moe.load(tmp_path / "run", mesh="data=1").model.decoder.moe_1.w_out[...]
    assert (found == np.array([1.5, -6] * 3 + [0.375, -1.5] * 3)[:, None]).all()


def test_mxfp4_experts_of_whole_blocks_stay_in_their_4_bits(tmp_path):
    keys = {"hidden_size": 64, "intermediate_size": 32}
    folder = copy_of(
        "gpt_oss", tmp_path / "model", **keys, quantization_config={"quant_method": "mxfp4"}
    )
    family, shape = read_shape(json.loads((folder / "config.json").read_bytes()))
    model, rng = (
        abstract_model(experiment(family, shape), shape.vocab_size),
        np.random.default_rng(0),
    )
    tensors = {}
    for place in places(family, model, shape.vocab_size, lambda _: True):
        if len(place.shape) == 3:
            blocks = place.shape[0], place.shape[2], place.shape[1] // 32
            tensors[f"{place.name}_blocks"] = rng.integers(0, 256, (*blocks, 16), "u1")
            tensors[f"{place.name}_scales"] = rng.integers(115, 125, blocks, "u1")
        else:
            tensors[place.name] = rng.normal(0, 0.2, place.shape).astype(ml_dtypes.bfloat16)
    tensors = {name: Deferred.of(array) for name, array in tensors.items()}
    write_tensors(folder, tensors, 10**9)
    moe.import_hf(folder, tmp_path / "run")
    moe.export_hf(run := moe.load(tmp_path / "run", mesh="data=1"), tmp_path / "out")
    layer = run.model.decoder.moe_1
    assert {format_of(w.get_raw_value()) for w in (layer.w_in, layer.w_gate, layer.w_out)} == {
        "mxfp4"
    }
    wanted = dequantized(tensors, {"quant_method": "mxfp4"}, np.dtype(ml_dtypes.bfloat16))
    for name, found in Repository(tmp_path / "out", None).tensors().items():
        np.testing.assert_array_equal(found.read(), wanted[name].read(), name, strict=True)
    moe.import_hf(tmp_path / "out", tmp_path / "floats")
    packed, floats = (
        stored.logits(r, np.arange(9)) for r in (run, moe.load(tmp_path / "floats", mesh="data=1"))
    )
    assert np.median(abs(packed - floats)) < 0.01 * floats.std()


def test_a_family_of_ones_own_goes_both_ways(tmp_path):
    @moe.register.family
    def capped():
        return moe.register.family["llama"]().but(
            model_type="capped",
            defaults={"cap": 30.0},
            keys={"cap": "attention.softcap"},
            tensors=[Tensor("mlp.gate_up_proj.weight", "ffn: w_gate w_in")],
        )

    def fuse(tensors):
        for block in ("model.layers.0.mlp.", "model.layers.1.mlp."):
            parts = [tensors.pop(f"{block}{part}_proj.weight") for part in ("gate", "up")]
            tensors[f"{block}gate_up_proj.weight"] = np.concatenate(parts)

    try:
        before = rewritten("llama", tmp_path / "model", fuse, model_type="capped", cap=2.0)
        moe.import_hf(tmp_path / "model", tmp_path / "run")
        moe.export_hf(run := moe.load(tmp_path / "run", mesh="data=1"), tmp_path / "out")
    finally:
        del moe.register.family.plug_ins["capped"]
    assert run.config.attention.softcap == 2
    assert (
        before["model.layers.1.mlp.up_proj.weight"] == run.model.decoder.ffn_1.w_in[...].T
    ).all()
    stored.assert_same_tensors(tmp_path / "out", tmp_path / "model")


def test_bfloat16_stays_for_decoding_and_training_adds_what_its_objective_needs(imported, tmp_path):
    run = moe.load(folder := shutil.copytree(imported("mixtral"), tmp_path / "run"), mesh="data=1")
    assert run.model.decoder.moe_0.w_in[...].dtype == ml_dtypes.bfloat16
    config = run.config.override({"train": {"objective": "multi_token", "batch_size": 1}})
    run = moe.train(config, folder, problem="copy", steps=1, mesh="data=1")
    assert run.model.decoder.moe_0.w_in[...].dtype == np.float32
    assert next(iter(read_metrics(folder)))["train/mtp_loss"] > 0
    moe.export_hf(folder, tmp_path / "out")
    assert stored.tensors(tmp_path / "out").keys() == stored.tensors(MODELS / "mixtral").keys()


def test_a_full_disk_is_found_before_anything_is_written(imported, tmp_path, monkeypatch):
    run_dir, usage = imported("llama"), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    for convert, source in [
        (moe.import_hf, MODELS / "llama"),
        (moe.export_hf, run_dir),
        (moe.upcycle, run_dir),
    ]:
        with pytest.raises(moe.UserError, match="on the disk of"):
            convert(source, tmp_path / "new")
    assert not list(tmp_path.iterdir())
