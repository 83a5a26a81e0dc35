import json
import re
import shutil

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

import moe_transformer as moe
from moe_transformer.interop.hf_config import experiment
from moe_transformer.interop.shape import read_shape
from moe_transformer.runs import read_metrics
from moe_transformer.runs.checkpoint_writer import CheckpointWriter
from moe_transformer.runs.record import read_record
from tests.interop import stored
from tests.interop.stored import MODELS, NEW_TOKENS, PROMPT, STORED, TEXT, contents, copy_of
from tests.runs.test_buckets import RUN, folder  # noqa: F401


def config_of(name, **changes):
    keys = json.loads((MODELS / name / "config.json").read_bytes()) | changes
    return experiment(*read_shape({key: value for key, value in keys.items() if value is not ...}))


def nats(name):
    """Of each of TEXT's tokens after the first input, as transformers has them."""
    outputs = np.load(MODELS / name / "outputs.npz")
    log_p = outputs["logits"] - np.logaddexp.reduce(outputs["logits"], -1, keepdims=True)
    return -log_p[np.arange(len(log_p)), [*outputs["ids"][1:], 2]]


@pytest.mark.parametrize("name", STORED)
def test_ids_and_logits_are_those_of_transformers(imported, name):
    run, wanted = moe.load(imported(name), mesh="data=1"), np.load(MODELS / name / "outputs.npz")
    assert [*run.tokenizer.start_ids, *run.tokenizer.encode(TEXT)] == wanted["ids"].tolist()
    np.testing.assert_allclose(stored.logits(run, wanted["ids"]), wanted["logits"], 0, 1e-4)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "deepseek_v3", "qwen3_next"])
def test_greedy_text_is_that_of_transformers(imported, name):
    run, wanted = moe.load(imported(name), mesh="data=1"), np.load(MODELS / name / "outputs.npz")
    found = moe.generate(run, [PROMPT], temperature=0, max_new_tokens=NEW_TOKENS)
    assert found == [str(wanted["greedy"])]


def test_evaluation_and_scoring_give_the_loss_of_transformers(imported, cli, tmp_path):
    (tmp_path / "test.txt").write_text(TEXT)
    command = "eval", "--run-dir", imported("llama"), "--split", "test", "--json"
    code, _, error = cli(*command)
    assert code == 2 and "Give --problem and --data" in error
    _, out, _ = cli(*command, "--problem", "text_file", "--data", tmp_path, "--mesh", "data=1")
    assert json.loads(out)["loss"] == pytest.approx(nats("llama").mean(), abs=1e-5)
    run = moe.load(imported("llama"), mesh="data=1")
    (score,) = moe.score(run, [(TEXT[:7], TEXT[7:])])
    assert (score.log_prob, score.tokens) == (pytest.approx(-nats("llama")[2:-1].sum()), 14)


def test_fine_tuning_starts_from_the_imported_weights(imported, cli, tmp_path):
    run_dir = shutil.copytree(imported("llama"), tmp_path / "run")
    for split in ("train", "validation"):
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / "data" / f"{split}.txt").write_text(TEXT)
    command = "train", "--run-dir", run_dir, "--mesh", "data=1"
    data = "--problem", "text_file", "--data", tmp_path / "data"
    before = contents(run_dir)
    for arguments, cause in (
        ((), "Give --problem and --data"),
        ((*data, "--hparams", "attention_lm_moe_debug"), "data.tokenizer: stored huggingface"),
        ((*data, "--set", "ffn.hidden_size=8"), "decoder/ffn_0/w_gate: stored (16, 12)"),
    ):
        code, _, error = cli(*command, *arguments)
        assert code == 2 and cause in error and contents(run_dir) == before

    # At this seed and length, the one row of an epoch is the text from its start.
    length = len(nats("llama"))
    seed = next(s for s in range(99) if starts_at_the_start(run_dir, tmp_path / "data", length, s))
    settings = f"seq_len={length}", "batch_size=1", "learning_rate=0.01", "steps=3", f"seed={seed}"
    assert cli(*command, *data, *(f"--set=train.{s}" for s in settings))[0] == 0
    first, last = read_metrics(run_dir)
    assert first["train/loss"] == pytest.approx(nats("llama").mean(), abs=1e-5)
    assert last["eval/loss"] < first["train/loss"] - 0.1
    assert read_record(run_dir).origin["imported"]["dtype"] == "float16"
    assert "train.batch_size: stored 1" in cli(*command, "--set", "train.batch_size=2")[2]

    moe.export_hf(run_dir, tmp_path / "out")
    assert {str(a.dtype) for a in stored.tensors(tmp_path / "out").values()} == {"float32"}
    shutil.rmtree(run_dir / "checkpoints")
    assert "was imported, and has lost its checkpoints" in cli(*command)[2]


def starts_at_the_start(run_dir, data, length, seed):
    tokenizer = moe.data.Tokenizer.load(run_dir / "tokenizer")
    dataset = moe.register.problem["text_file"](moe.Experiment(), data).prepare(tokenizer)
    return dataset.train_batch(range(1), length, seed)["tokens"][0, 0] == 1


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "model_type", "gemma"),
        ("llama", "architectures", ["LlamaForSequenceClassification"]),
        ("llama", "rope_scaling", {"rope_type": "longrope", "factor": 8.0}),
        ("llama", "rope_parameters", {"rope_type": "yarn", "rope_theta": 1e4}),
        ("llama", "partial_rotary_factor", 0.5),
        ("mixtral", "attention_bias", True),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "quantization_config", {"quant_method": "awq"}),
        ("gpt_oss", "layer_types", ["linear_attention", "full_attention"]),
        ("llama", "mlp_bias", True),
        ("llama", "is_causal", False),
        ("llama", "sliding_window", 4),
        ("llama", "hidden_act", "mish"),
        ("llama", "quantization_config", {"bits": 4}),
        ("llama", "auto_map", {"AutoModel": "own.Model"}),
        ("llama", "hidden_size", "16"),
        ("llama", "num_hidden_layers", 10**9),
        ("llama", "num_key_value_heads", 3),
        ("mixtral", "router_jitter_noise", 0.01),
        ("mixtral", "num_local_experts", -1),
        ("mixtral", "num_experts", 5),
        ("mixtral", "num_experts_per_tok", 5),
        ("olmoe", "clip_qkv", 8.0),
        ("olmoe", "head_dim", 8),
        ("qwen3_moe", "shared_expert_intermediate_size", 8),
        ("qwen3_moe", "layer_types", ["full_attention", "sliding_attention"]),
    ],
)
def test_a_feature_that_is_not_implemented_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(moe.UserError, match=f"config.json of .*{key}="):
        moe.import_hf(copy_of(name, tmp_path / "model", **{key: value}), tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_keys_of_older_releases_mean_the_same():
    old = {"rope_parameters": ..., "rope_theta": 50, "rope_scaling": None, "torch_dtype": "float32"}
    old |= {"num_local_experts": ..., "num_experts": 4, "max_window_layers": 2, "sliding_window": 9}
    assert config_of("qwen3_moe", **old) == config_of("qwen3_moe")
    assert config_of("mixtral", rope_parameters=...).attention.rotary_base == 1e6


def test_dense_layers_stand_where_the_config_puts_them():
    config = config_of("qwen3_moe", num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[5])
    assert config.model.layers == "(global,ffn,global,moe)*2,(global,ffn)*2"


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({NORM: None}, f"Missing: {NORM}"),
        ({"model.norm.bias": np.ones(16, "f")}, "Left over: model.norm.bias"),
        ({NORM: np.ones(1, "f")}, "is (1,), and config.json needs (16,)"),
        ({NORM: np.ones(16, np.int8)}, "stored as I8"),
        ({NORM: np.full(16, np.nan, "f")}, "not finite"),
        ({"lm_head.weight": np.ones((44, 16), "f")}, "tie_word_embeddings=true"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(tmp_path, changes, cause):
    source = copy_of("llama", tmp_path / "model")
    kept = {k: v for k, v in (stored.tensors(source) | changes).items() if v is not None}
    safetensors.numpy.save_file(kept, source / "model.safetensors")
    with pytest.raises(moe.UserError, match=re.escape(cause)):
        moe.import_hf(source, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("pattern", "content", "cause"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"[]", "not a JSON object"),
        ("config.json", b'{"model_type":\n', "is not JSON.*line 2"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", b"{}", "tokenizer.json cannot be read"),
        ("*.index.json", None, "Only safetensors"),
        ("*.index.json", b'{"weight_map": {"a": "../b"}}', "must name files in that folder"),
        ("model-00002*", None, "has no model-00002"),
        ("model-00002*", b"version https://git-lfs.github.com/spec/v1\n", "model-00002.*Git LFS"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, pattern, content, cause):
    (path,) = copy_of("mixtral", tmp_path / "model").glob(pattern)
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(moe.UserError, match=cause):
        moe.import_hf(path.parent, tmp_path / "run")


def test_nothing_is_overwritten_or_left_half_written(tmp_path, monkeypatch, cli):
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "notes").write_text("mine")
    code, _, error = cli("import-hf", MODELS / "llama", "--run-dir", tmp_path / "used")
    assert code == 2 and "is not empty: it has notes" in error

    def fill_the_disk(*arguments):
        raise OSError("No space left on device")

    (tmp_path / "empty").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointWriter, "save", fill_the_disk)
        for name in ("new", "empty"):
            assert cli("import-hf", MODELS / "llama", "--run-dir", tmp_path / name)[0] == 2
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["empty", "notes", "used"]
    monkeypatch.chdir(tmp_path / "empty")
    assert cli("import-hf", MODELS / "llama", "--run-dir", ".")[0] == 0
    assert moe.load(".", mesh="data=1").step == 0


def test_a_run_can_be_made_in_a_bucket_and_exported_from_it(folder, tmp_path):  # noqa: F811
    moe.import_hf(MODELS / "olmoe", RUN)
    assert (folder / "config.json").exists()
    with pytest.raises(moe.UserError, match="is not empty"):
        moe.import_hf(MODELS / "llama", RUN)
    moe.export_hf(RUN, tmp_path / "out")
    stored.assert_same_tensors(tmp_path / "out", MODELS / "olmoe")


def test_the_hub_is_asked_for_one_commit_and_no_weights_of_a_refused_model(tmp_path, monkeypatch):
    source, snapshot, asked = copy_of("mixtral", tmp_path / "hub"), tmp_path / "c0ffee", []
    (source / "consolidated.safetensors").write_text("another format")
    snapshot.mkdir()

    def download(name, revision, allow_patterns):
        asked.append(revision)
        for path in (path for pattern in allow_patterns for path in source.glob(pattern)):
            shutil.copy(path, snapshot)
        return str(snapshot)

    with pytest.raises(moe.UserError, match="is not a folder, or a name on the Hub"):
        moe.import_hf(tmp_path / "absent", tmp_path / "run")
    with pytest.raises(moe.UserError, match="cannot be fetched"):
        moe.import_hf("nobody/nothing", tmp_path / "run")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    stored.edit_json(source / "config.json", {"attention_bias": True})
    with pytest.raises(moe.UserError, match="attention_bias"):
        moe.import_hf("owner/model", tmp_path / "run")
    assert not list(snapshot.glob("*.safetensors"))
    stored.edit_json(source / "config.json", {"attention_bias": ...})
    moe.import_hf("owner/model", tmp_path / "run", revision="v1")
    assert asked[1:] == ["v1", "c0ffee", "c0ffee"]
    assert not (snapshot / "consolidated.safetensors").exists()
    assert read_record(tmp_path / "run").origin["imported"]["revision"] == "c0ffee"
