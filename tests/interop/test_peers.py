"""Against transformers itself. `scripts/test --peers` installs it and runs these."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.core.parameters import variables
from moe_transformer.interop.quantization import dequantized
from moe_transformer.runs.deferred import Deferred
from tests.data.test_tokenizers import CODE, learn
from tests.interop import peers, stored
from tests.interop.stored import CASES, MODELS, NEW_TOKENS, PROMPT, STORED, TEXT, native_run
from tests.interop.test_export import REWRITTEN

ADAPTED = (
    "llama",
    "mixtral",
    "olmoe",
    "granitemoe",
    "qwen2_moe",
    "qwen3_next",
    "deepseek_v3",
    "gpt_oss",
    "kimi_linear",
    "gemma4",
)
pytest.importorskip("transformers", reason="scripts/test --peers runs this")


def assert_agrees(run_dir, folder, record_property):
    run, wanted = moe.load(run_dir, mesh="data=1"), peers.outputs(folder)
    assert [*run.tokenizer.start_ids, *run.tokenizer.encode(TEXT)] == wanted["ids"].tolist()
    difference = np.abs(stored.logits(run, wanted["ids"]) - wanted["logits"]).max()
    record_property("largest_difference", float(difference))
    assert difference < 1e-4
    found = moe.generate(run, [PROMPT], temperature=0, max_new_tokens=NEW_TOKENS)
    # A random model gives bytes that are not UTF-8, which the two libraries mark differently.
    marked = run.tokenizer.continuing.decode(wanted["greedy_ids"])
    assert found == [marked if "\ufffd" in wanted["greedy"] else wanted["greedy"]]
    return wanted


@pytest.mark.parametrize("name", CASES)
def test_a_model_goes_both_ways(tmp_path, name, record_property):
    source, run_dir, out = (tmp_path / part for part in ("source", "run", "out"))
    peers.save_model(name, source)
    moe.import_hf(source, run_dir)
    wanted = assert_agrees(run_dir, source, record_property)
    moe.export_hf(run_dir, out, shard_bytes=10_000)
    stored.assert_same_tensors(out, source)
    again = peers.outputs(out)
    np.testing.assert_allclose(again["logits"], wanted["logits"], 0, 1e-5)
    assert again["greedy"] == wanted["greedy"]


@pytest.mark.parametrize(
    ("name", "vision"),
    [
        ("qwen3_5_moe", {"depth": 1, "num_heads": 2, "out_hidden_size": 16}),
        ("gemma4", {"num_hidden_layers": 1, "head_dim": 4, "position_embedding_size": 4}),
    ],
)
def test_the_language_model_is_taken_from_beside_a_tower(
    tmp_path, name, vision, record_property, caplog
):
    source, run_dir, out = (tmp_path / part for part in ("source", "run", "out"))
    vision = {"hidden_size": 8, "intermediate_size": 8} | vision
    peers.save_model(name, source, {"vision_config": vision})
    with caplog.at_level("INFO"):
        moe.import_hf(source, run_dir)
    assert "and leaves " in caplog.text and "vis" in caplog.text
    wanted = assert_agrees(run_dir, source, record_property)
    moe.export_hf(run_dir, out)
    np.testing.assert_allclose(peers.outputs(out)["logits"], wanted["logits"], 0, 1e-5)
    theirs = {k.replace("language_model.", ""): a for k, a in stored.tensors(source).items()}
    for key, array in stored.tensors(out).items():
        np.testing.assert_array_equal(array, theirs[key], key, strict=True)


@pytest.mark.parametrize("name", STORED)
def test_the_stored_outputs_are_current(name):
    found, kept = peers.outputs(MODELS / name), np.load(MODELS / name / "outputs.npz")
    np.testing.assert_allclose(found["logits"], kept["logits"], 0, 1e-5)
    assert found["greedy"] == str(kept["greedy"])


@pytest.mark.parametrize(
    "settings",
    [
        {"data.tokenizer": "bytes", "model.layers": "global,ffn"},
        {"data.tokenizer": "bytes", "moe.granularity": 2, "moe.diet": True},
        {"data.tokenizer": "sentencepiece", "moe.k": 1, "attention.qk_norm": True},
        {"data.tokenizer": "sentencepiece", "model.layers": "(local[window=3],moe)*2"},
        {"data.tokenizer": "bytes", "moe.router": "sigmoid"},
        {"data.tokenizer": "bytes", "moe.router": "sigmoid", "moe.shared_size": 5},
        {"data.tokenizer": "bytes", "moe.shared_size": 5},
        {"data.tokenizer": "bytes", "model.layers": "global,ffn,global,moe"},
        {"data.tokenizer": "bytes", "model.layers": "mla,moe", "attention.rotary_interleaved": True}
        | {"top_k.normalize": False, "train.objective": "multi_token"},
        *({"data.tokenizer": "sentencepiece"} | settings for settings, _ in REWRITTEN.values()),
    ],
)
def test_a_run_of_our_own_loads_in_transformers(tmp_path, settings, record_property):
    tokenizer = learn([*CODE, TEXT * 9]) if settings["data.tokenizer"] != "bytes" else None
    native_run(tmp_path / "run", {"moe.router": "top_k", "train.seq_len": 64} | settings, tokenizer)
    moe.export_hf(tmp_path / "run", tmp_path / "out")
    assert_agrees(tmp_path / "run", tmp_path / "out", record_property)


def test_an_upcycled_llama_is_a_mixtral_with_the_same_logits(imported, tmp_path):
    moe.upcycle(imported("llama"), tmp_path / "run", settings={"moe.num_experts": 3})
    moe.export_hf(tmp_path / "run", tmp_path / "out")
    found, wanted = peers.outputs(tmp_path / "out"), peers.outputs(MODELS / "llama")
    np.testing.assert_allclose(found["logits"], wanted["logits"], 0, 1e-4)


@pytest.mark.parametrize(
    ("name", "targets"),
    [(name, None) for name in ADAPTED]
    + [("granitemoe", "w_in,w_logits"), ("mixtral", "moe_1/w_out,w_q")],
)
def test_peft_loads_the_adapters_to_our_logits(tmp_path, name, targets):
    import peft
    import torch
    import transformers

    peers.save_model(name, source := tmp_path / "source")
    moe.import_hf(source, tmp_path / "run")
    settings = {"lora.rank": 3, "lora.alpha": 5} | ({"lora.targets": targets} if targets else {})
    run = moe.load(tmp_path / "run", mesh="data=1", settings=settings)
    ids, rng = peers.outputs(source)["ids"], np.random.default_rng(0)
    before = stored.logits(run, ids)
    for path, half in variables(run.model).items():
        if path.endswith(("lora_a", "lora_b")):
            half.set_raw_value(jnp.asarray(0.1 * rng.standard_normal(half.shape, "f")))
    moe.export_hf(run, tmp_path / "adapter", adapter=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(torch.tensor(ids[None]))
    wanted = stored.logits(run, ids)
    assert np.abs(wanted - before).max() > 0.01
    np.testing.assert_allclose(theirs.logits[0].detach(), wanted, 0, 2e-4)


def test_fp8_is_dequantised_as_transformers_does_it():
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes, scales = (100 * torch.randn(2, 8, 12)).to(torch.float8_e4m3fn), torch.rand(2, 2, 2)
    wanted = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32).numpy()
    ours = codes.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn)
    tensors = {"w": Deferred.of(ours), "w_scale_inv": Deferred.of(scales.numpy())}
    found = dequantized(tensors, {"weight_block_size": [4, 6]}, np.dtype("f"))
    np.testing.assert_array_equal(found["w"].read(), wanted, strict=True)


def test_mxfp4_is_dequantised_as_transformers_does_it():
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    codes, scales = (
        rng.integers(0, 256, (2, 5, 3, 16), "u1"),
        rng.integers(100, 150, (2, 5, 3), "u1"),
    )
    wanted = convert_moe_packed_tensors(*map(torch.tensor, (codes, scales))).float().numpy()
    tensors = {"w_blocks": Deferred.of(codes), "w_scales": Deferred.of(scales)}
    found = dequantized(tensors, {"quant_method": "mxfp4"}, np.dtype(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(found["w"].read().astype("f"), wanted, strict=True)
