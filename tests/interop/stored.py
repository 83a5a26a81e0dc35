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
from moe_transformer.models.by_layer import placeholders
from moe_transformer.models.model import resolve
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
    fused: bool = False


def rope(kind, **more):
    """TEXT is longer than the original context."""
    scaling = {"rope_type": kind, "factor": 8.0, "original_max_position_embeddings": 8}
    return {"rope_scaling": scaling | more}


ROUTED = {"num_experts": 4, "num_experts_per_tok": 2}
QWEN = ROUTED | {"head_dim": 6, "moe_intermediate_size": 4}
BIAS, WIDE = {"attention_bias": True}, {"head_dim": 8}
WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
NEXT = QWEN | WIDE | {"shared_expert_intermediate_size": 6, "linear_conv_kernel_dim": 3}
NEXT |= {"linear_key_head_dim": 4, "linear_value_head_dim": 6}
NEXT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
OSS = WIDE | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4}
GRANITE = {"num_local_experts": 4, "embedding_multiplier": 3.0, "residual_multiplier": 0.6}
GRANITE |= {"attention_multiplier": 0.2, "logits_scaling": 3.0}
GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
GROUPED |= {"moe_intermediate_size": 4, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
LATENT = GROUPED | {"num_key_value_heads": 4, "kv_lora_rank": 6, "q_lora_rank": 10}
LATENT |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 3}
INDEXED = LATENT | {"index_topk": 5, "index_head_dim": 12, "index_n_heads": 16}
KDA = LATENT | {"q_lora_rank": None, "linear_head_dim": 6, "linear_num_heads": 2}
KDA |= {"layer_types": ["linear_attention", "full_attention"], "num_experts": 8}
del KDA["n_routed_experts"]
GEMMA = {"hidden_size_per_layer_input": 0, "sliding_window": 4, "head_dim": 6}
GEMMA |= {"global_head_dim": 16, "final_logit_softcapping": 3.0, "pad_token_id": 0}
GEMMA_MOE = GEMMA | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA_MOE |= {"moe_intermediate_size": 4, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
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
    "llama_3": Case("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=2.0) | WIDE),
    "llama_linear": Case("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}} | BIAS),
    "mistral": Case("mistral", {"sliding_window": 4}, True),
    "qwen2": Case("qwen2", WINDOW | rope("yarn") | WIDE),
    "qwen3": Case("qwen3", WINDOW | BIAS | rope("yarn", attention_factor=1.3) | WIDE),
    "qwen2_moe": Case("qwen2_moe", QWEN | WINDOW | {"shared_expert_intermediate_size": 6}),
    "qwen3_next": Case("qwen3_next", NEXT | {"full_attention_interval": 2}, dtype="bfloat16"),
    "qwen3_next_fused": Case("qwen3_next", NEXT | {"num_hidden_layers": 4}, fused=True),
    "mixtral_fused": Case("mixtral", ROUTED, True, fused=True),
    "gpt_oss": Case("gpt_oss", OSS | rope("yarn", truncate=False) | {"swiglu_limit": 1.5}),
    "gpt_oss_plain": Case("gpt_oss", OSS | {"rope_scaling": {"rope_type": "default"}}),
    "glm4_moe": Case("glm4_moe", GROUPED | BIAS | WIDE | {"use_qk_norm": True}),
    "glm4_moe_fused": Case("glm4_moe", GROUPED | {"n_shared_experts": 2}, fused=True),
    "granitemoe": Case("granitemoe", GRANITE | {"tie_word_embeddings": True}),
    "granitemoe_fused": Case("granitemoe", GRANITE | BIAS, fused=True),
    "deepseek_v3": Case(
        "deepseek_v3", LATENT | rope("yarn", mscale=1.0, mscale_all_dim=0.7), True, "bfloat16"
    ),
    "deepseek_v3_other": Case(
        "deepseek_v3",
        LATENT | BIAS | {"rope_interleave": False, "norm_topk_prob": False},
        fused=True,
    ),
    "deepseek_v2": Case("deepseek_v2", LATENT | {"topk_method": "group_limited_greedy"}),
    "deepseek_v2_lite": Case(
        "deepseek_v2",
        LATENT | rope("yarn", mscale=0.707, mscale_all_dim=0.707) | {"q_lora_rank": None},
    ),
    "minimax_m2": Case("minimax_m2", ROUTED | WIDE | {"rotary_dim": 4}),
    "minimax_m2_fused": Case("minimax_m2", ROUTED | WIDE, fused=True),
    "glm4_moe_lite": Case(
        "glm4_moe_lite",
        LATENT | {"num_hidden_layers": 3, "mlp_layer_types": ["sparse", "dense", "sparse"]},
    ),
    "deepseek_v32": Case("deepseek_v32", INDEXED | rope("yarn", mscale=1.0, mscale_all_dim=1.0)),
    "glm_moe_dsa": Case("glm_moe_dsa", INDEXED, fused=True),
    "kimi_linear": Case("kimi_linear", KDA),
    "kimi_linear_fused": Case("kimi_linear", KDA | {"hidden_act": "gelu"}, fused=True),
    "qwen3_5_moe": Case("qwen3_5_moe_text", NEXT | {"full_attention_interval": 2}),
    "gemma4": Case("gemma4_text", GEMMA_MOE, True),
    "gemma4_dense": Case("gemma4_text", GEMMA | BIAS | {"num_hidden_layers": 12}, True),
}
STORED = "llama", "mixtral", "olmoe", "qwen3_moe", "deepseek_v3", "qwen3_next", "gpt_oss"
STORED += "deepseek_v32", "kimi_linear", "gemma4"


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
        for path, array in placeholders(model).items()
    }
    weights |= {path: np.float32(config.moe.k)[...] for path in weights if "trained_k" in path}
    fields = {"problem": None, "data": None, "fingerprint": {}, "history": [{"step": 0}]}
    record = Record(**fields, tasks=[t.to_dict() for t in model.tasks], config=config.to_dict())
    create_run(folder, record, tokenizer, weights)
    return folder
