import json
import re
import shutil

import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.data.tokenizers.hugging_face import HuggingFaceTokenizer
from moe_transformer.decoding.framing import Frame
from moe_transformer.interop import serving
from moe_transformer.interop.describing import describe
from moe_transformer.interop.shape import read_shape
from tests.interop import stored
from tests.interop.stored import MODELS, STORED, TEXT, native_run
from tests.problems.chats import byte_tokenizer
from tests.tiny import tiny

KNOWN = {"vocab_size": 257, "max_position_embeddings": 16}
PLAIN = {"moe.router": "top_k", "model.scale_embeddings": False}


def config_json(folder):
    return json.loads((folder / "config.json").read_bytes())


@pytest.mark.parametrize("name", STORED)
def test_a_round_trip_changes_no_weight_or_field(imported, cli, tmp_path, tmp_path_factory, name):
    command = "export-hf", "--run-dir", imported(name), "--out", tmp_path
    assert cli(*command, "--shard-bytes", 6000)[0] == 0
    stored.assert_same_tensors(tmp_path, MODELS / name)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_bytes())
    assert index["weight_map"].keys() == stored.tensors(tmp_path).keys()
    ours, theirs = (read_shape(config_json(f))[1].model_dump() for f in (tmp_path, MODELS / name))
    assert config_json(tmp_path)["model_type"] == config_json(MODELS / name)["model_type"]
    # The first three are spelled out, and the rest follow from the others or have no tensors.
    may_differ = {"head_dim", "rope_scaling", "mlp_only_layers", "full_attention_interval"}
    assert {key for key in ours if ours[key] != theirs[key]} <= may_differ | {
        "num_nextn_predict_layers"
    }
    moe.import_hf(tmp_path, back := tmp_path_factory.mktemp("back"))
    run, wanted = moe.load(back, mesh="data=1"), np.load(MODELS / name / "outputs.npz")
    if ours["rope_scaling"]:
        np.testing.assert_allclose(stored.logits(run, wanted["ids"]), wanted["logits"], 0, 1e-4)
    for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (tmp_path / file).read_bytes() == (MODELS / name / file).read_bytes()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    assert "is not empty" in cli(*command)[2]


def test_a_run_of_our_own_comes_back_with_its_ids_and_logits(tmp_path):
    """Its embeddings are scaled and tied, and its experts are cut."""
    native_run(tmp_path / "run", {"moe.router": "top_k", "moe.granularity": 2})
    moe.export_hf(tmp_path / "run", tmp_path / "out")
    assert config_json(tmp_path / "out")["model_type"] == "mixtral"
    moe.import_hf(tmp_path / "out", tmp_path / "back")
    run, back = (moe.load(tmp_path / name, mesh="data=1") for name in ("run", "back"))
    assert back.tokenizer.start_ids == (back.tokenizer.end_id,) == (256,)
    ids = back.tokenizer.encode(TEXT)
    np.testing.assert_allclose(stored.logits(back, ids), stored.logits(run, ids), 0, 1e-5)


@pytest.mark.parametrize(
    ("settings", "family"),
    [
        ({"model.layers": "global,ffn,global[dropout=0.1,tile=8],ffn"}, "llama"),
        ({"model.layers": "(local[window=4],moe[k=3])*2", "attention.value_size": 8}, "mixtral"),
        ({"attention.qk_norm": True, "attention.qk_norm_scope": "all_heads"}, "olmoe"),
        ({"attention.qk_norm": True, "model.layers": "global,moe,global,ffn"}, "qwen3_moe"),
        ({"moe.router": "sigmoid", "moe.shared_size": 16}, "glm4_moe"),
        ({"moe.router": "sigmoid", "model.layers": "mla,ffn,mla,moe"}, "deepseek_v3"),
        ({"top_k.normalize": False}, "qwen2_moe"),
        ({"model.residual_multiplier": 0.5}, "granitemoe"),
        ({"model.layers": "global,ffn", "attention.bias": "qkv"}, "qwen2"),
    ],
)
def test_the_family_follows_from_the_settings(settings, family):
    assert describe(tiny(PLAIN | settings), KNOWN, [2])[0].model_type == family


@pytest.mark.parametrize(
    "setting",
    [
        "moe.router=switch",
        "moe.capacity_factor=1.5",
        "moe.hidden_sizes=16,16",
        "moe.gated=false",
        "attention.softcap=5.0",
        "attention.rotary=false",
        "attention.value_size=2",
        "norm.kind=layer",
        "model.postprocess=an",
        "model.layers=timing,global,moe",
        "model.layers=moe,global",
        "model.layers=global+local,moe",
    ],
)
def test_a_model_that_no_family_can_express_is_refused_by_name(setting):
    key, value = setting.split("=")
    with pytest.raises(moe.UserError, match=f"mixtral: .*{re.escape(f'{key} is {value}')}"):
        describe(tiny(PLAIN | {key: value}), KNOWN, [2])


def test_layers_that_differ_are_refused():
    with pytest.raises(moe.UserError, match=r"moe\.k is 2 in one layer, and 3 in another"):
        describe(tiny(PLAIN | {"model.layers": "global,moe,global,moe[k=3]"}), KNOWN, [2, 3])


def test_gates_are_normalised_as_they_were_trained(imported, tmp_path):
    native_run(tmp_path / "top_1", {"moe.router": "top_k", "moe.k": 1, "attention.qk_norm": True})
    moe.export_hf(tmp_path / "top_1", tmp_path / "a")
    moe.export_hf(imported("qwen3_moe"), tmp_path / "b", settings={"moe.k": 1})
    assert [config_json(tmp_path / name)["norm_topk_prob"] for name in "ab"] == [False, True]
    moe.import_hf(tmp_path / "b", tmp_path / "back")
    moe.export_hf(tmp_path / "back", tmp_path / "c")
    assert config_json(tmp_path / "c") == config_json(tmp_path / "b")


def test_a_dtype_can_be_chosen_and_a_failure_leaves_nothing(imported, tmp_path):
    moe.export_hf(imported("olmoe"), tmp_path / "out", dtype="bfloat16")
    assert {str(a.dtype) for a in stored.tensors(tmp_path / "out").values()} == {"bfloat16"}
    with pytest.raises(moe.UserError, match="Did you mean bfloat16"):
        moe.export_hf(imported("olmoe"), tmp_path / "other", dtype="bfloat")
    with pytest.raises(moe.UserError, match=r"attention\.softcap"):
        moe.export_hf(imported("olmoe"), tmp_path / "other", settings={"attention.softcap": 3})
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("name", ["mixtral", "olmoe"])
def test_an_export_of_pairs_states_the_prompt_that_the_run_builds(imported, tmp_path, name):
    config = moe.load(folder := shutil.copytree(imported(name), tmp_path / "run")).config
    config = config.override({"train": {"seq_len": 64, "batch_size": 1}})
    moe.export_hf(
        run := moe.train(config, folder, problem="copy", steps=1, mesh="data=1"), tmp_path / "out"
    )
    before, after = map(
        json.loads, re.findall(r"\[.*?\]", (tmp_path / "out/README.md").read_text())
    )
    ids = run.tokenizer.encode("the cat")
    assert Frame(run, run.model.tasks[0]).rows.piece(ids).tokens.tolist() == [*before, *ids, *after]


def test_an_export_stops_wherever_a_turn_ends(tmp_path):
    source = "{% for m in messages %}{{ m.content }}<eot>{% endfor %}"
    tool_use = {"additional_chat_templates/tool_use.jinja": source.replace("<eot>", "<call>")}
    files = byte_tokenizer(None, ["<end>", "<eot>", "<call>"]).files | tool_use
    files |= {"chat_template.jinja": source, "generation_config.json": '{"top_k": 5}'}
    tokenizer = HuggingFaceTokenizer(HuggingFaceTokenizer.pack(files, 259, [256]))
    native_run(tmp_path / "run", PLAIN, tokenizer)
    moe.export_hf(tmp_path / "run", out := tmp_path / "out")
    generation = json.loads((out / "generation_config.json").read_bytes())
    assert generation == {"top_k": 5, "eos_token_id": [256, 257, 258]}
    assert config_json(out)["eos_token_id"] == [256, 257, 258]
    assert all((out / name).read_text() == text for name, text in tool_use.items())


def test_deepseek_states_the_keys_for_which_vllm_has_other_defaults():
    settings = PLAIN | {"model.layers": "mla,moe", "attention.rotary_interleaved": True}
    _, v3 = describe(tiny(settings | {"moe.router": "sigmoid"}), KNOWN, [2])
    assert (v3["scoring_func"], v3["topk_method"]) == ("sigmoid", "noaux_tc")
    _, v2 = describe(tiny(settings | {"top_k.normalize": False}), KNOWN, [2])
    assert (v2["scoring_func"], v2["norm_topk_prob"]) == ("softmax", False)


OLMOE = {"attention.qk_norm": True, "attention.qk_norm_scope": "all_heads"}
LATENT = {"model.layers": "mla,moe", "moe.router": "sigmoid", "attention.rotary_interleaved": False}
REWRITTEN = {
    "epsilon": (
        OLMOE | {"top_k.normalize": False, "norm.epsilon": 0.1},
        {"model_type": "olmoe", "rms_norm_eps": 1e-5, "tie_word_embeddings": False},
    ),
    "rope": (LATENT | {"mla.q_rank": 6}, {"model_type": "deepseek_v3", "rope_interleave": True}),
    "biases": ({"top_k.normalize": False}, {"model_type": "qwen2_moe", "qkv_bias": True}),
    "tokenizer": ({"model.layers": "global,ffn", "attention.bias": "qkv"}, {"model_type": "llama"}),
    "tokenizer and window": (
        {"model.layers": "local[window=3],ffn", "attention.bias": "qkv"},
        {"model_type": "qwen2_moe"},
    ),
}


@pytest.mark.parametrize("name", ["epsilon", "rope", "tokenizer"])
def test_weights_are_rewritten_for_other_readers_and_compute_the_same(tmp_path, name):
    settings, wanted = REWRITTEN[name]
    native_run(tmp_path / "run", PLAIN | settings)
    moe.export_hf(tmp_path / "run", out := tmp_path / "out")
    assert wanted.items() <= config_json(out).items() and not (out / "README.md").exists()
    moe.import_hf(out, tmp_path / "back")
    run, back = (moe.load(tmp_path / name, mesh="data=1") for name in ("run", "back"))
    ids = run.tokenizer.encode("the cat sat")
    np.testing.assert_allclose(stored.logits(back, ids), stored.logits(run, ids), 0, 1e-4)


@pytest.mark.parametrize(
    ("settings", "ignored"),
    [
        (OLMOE, {"norm_topk_prob": True}),
        (
            LATENT | {"model.layers": "mla[rotary_interleaved=false],moe"},
            {"rope_interleave": False},
        ),
    ],
)
def test_what_cannot_be_rewritten_for_vllm_is_stated_in_the_export(tmp_path, settings, ignored):
    native_run(tmp_path / "run", PLAIN | settings)
    moe.export_hf(tmp_path / "run", out := tmp_path / "out")
    assert serving.ignored_by_vllm(config_json(out)) == ignored
    assert f"ignores {next(iter(ignored))}=" in (out / "README.md").read_text()
