"""The tiny models that transformers is compared on, and what the tests of them share."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import safetensors.numpy

import moe_transformer as moe
from moe_transformer.models import abstract_model
from moe_transformer.models.model import resolve
from moe_transformer.parameters import arrays
from moe_transformer.runs.creation import create_run
from moe_transformer.runs.record import Record
from tests.tiny import tiny

MODELS = Path(__file__).with_name("models")
TEXT, PROMPT = "the cat sat on a mat and the dog ran on.\nthe cat ran", "the dog sat"
VOCAB_SIZE, NEW_TOKENS = 44, 10


class Case(NamedTuple):
    model_type: str
    config: dict
    adds_start: bool = False
    dtype: str = "float32"
    shard_bytes: int = 10**9


ROUTED = {"num_experts": 4, "num_experts_per_tok": 2}
QWEN = ROUTED | {"head_dim": 6, "moe_intermediate_size": 4}
CASES = {
    "llama": Case("llama", {"tie_word_embeddings": True, "head_dim": 6}, True, "float16"),
    "mixtral": Case("mixtral", ROUTED | {"sliding_window": 5}, True, "bfloat16", 9000),
    "olmoe": Case("olmoe", ROUTED | {"intermediate_size": 4}),
    "qwen3_moe": Case("qwen3_moe", QWEN | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "llama_untied": Case("llama", {"num_key_value_heads": None, "hidden_act": "gelu_new"}),
    "llama_deep": Case("llama", {"num_hidden_layers": 6, "hidden_act": "relu2"}),
    "mixtral_global": Case("mixtral", ROUTED | {"head_dim": 8, "hidden_act": "gelu"}, True),
    "mixtral_top_1": Case("mixtral", ROUTED | {"num_experts_per_tok": 1}, True),
    "olmoe_normalised": Case("olmoe", ROUTED | {"norm_topk_prob": True}),
    "olmoe_top_1": Case("olmoe", ROUTED | {"num_experts_per_tok": 1, "hidden_act": "relu"}),
    "qwen3_moe_every_second": Case(
        "qwen3_moe",
        QWEN | {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "qwen3_moe_window": Case("qwen3_moe", QWEN | {"use_sliding_window": True, "sliding_window": 3}),
}
STORED = "llama", "mixtral", "olmoe", "qwen3_moe"


def logits(run, ids):
    batch = {"tokens": ids, "positions": np.arange(len(ids)), "segments": np.ones(len(ids), int)}
    forward = jax.jit(lambda model, batch: model.logits(model(batch)[0]))
    return np.asarray(forward(run.model, {key: array[None] for key, array in batch.items()})[0])


def tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {k: v for file in files for k, v in safetensors.numpy.load_file(file).items()}


def assert_same_tensors(folder, other):
    ours, theirs = tensors(folder), tensors(other)
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
        np.testing.assert_array_equal(array, theirs[name], name, strict=True)


def edit_json(path, changes):
    """A change to `...` removes the key."""
    fields = json.loads(path.read_bytes()) | changes
    path.write_text(json.dumps({key: value for key, value in fields.items() if value is not ...}))


def copy_of(name, folder, **config):
    shutil.copytree(MODELS / name, folder)
    edit_json(folder / "config.json", config)
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def native_run(folder, settings, tokenizer=None):
    """A run of our own kind with random weights, made without the time that training takes."""
    config, tokenizer = resolve(tiny(settings)), tokenizer or moe.register.tokenizer["bytes"]()
    model, rng = abstract_model(config, tokenizer.vocab_size), np.random.default_rng(0)
    weights = {
        path: rng.normal(array.ndim == 1, 0.3, array.shape).astype(array.dtype)
        for path, array in arrays(model).items()
    }
    weights |= {path: np.float32(config.moe.k)[...] for path in weights if "trained_k" in path}
    fields = {"problem": None, "data": None, "fingerprint": {}, "history": [{"step": 0}]}
    record = Record(**fields, tasks=[t.to_dict() for t in model.tasks], config=config.to_dict())
    create_run(folder, record, tokenizer, weights)
    return folder
