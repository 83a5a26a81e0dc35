"""Makes an export mean the same to vLLM and to `AutoTokenizer` as it does to us.

vLLM's code for a family ignores some keys of config.json. Where the weights can be rewritten so
that such a key has the value that it assumes, they are.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.data.tokenizers.hugging_face import HuggingFaceTokenizer
from moe_transformer.interop.equivalents import Weights
from moe_transformer.interop.family import Family
from moe_transformer.interop.tokenizer_files import is_qwen2
from moe_transformer.runs.deferred import Deferred

_OLMOE_EPSILON = 1e-5
_SILU = {"hidden_act": "silu"}
VLLM_ASSUMES: Mapping[str, Mapping[str, Any]] = {
    "mixtral": _SILU,
    "qwen3_moe": _SILU,
    "qwen2_moe": _SILU | {"qkv_bias": True},
    "deepseek_v2": {"attention_bias": False},
    "deepseek_v3": {"attention_bias": False, "rope_interleave": True},
    "olmoe": _SILU
    | {"attention_bias": False, "norm_topk_prob": False}
    | {"rms_norm_eps": _OLMOE_EPSILON, "tie_word_embeddings": False},
}

Keys = dict[str, Any]
Rewrite = Callable[[Experiment, Weights], Experiment]
"""Changes the weights in place, and returns the settings under which they compute the same."""
Describe = Callable[..., tuple[Family, Keys]]
"""`describe`, with all but the settings and the unfit families given."""


def ignored_by_vllm(keys: Keys) -> Keys:
    """Returns the entries of a config.json in place of which vLLM would use another value."""
    assumed = VLLM_ASSUMES.get(keys["model_type"], {})
    return {key: keys[key] for key, value in assumed.items() if keys.get(key, value) != value}


def portable(
    config: Experiment, weights: Weights, tokenizer: HuggingFaceTokenizer, describe: Describe
) -> tuple[Experiment, Family, Keys]:
    """Returns the equivalent model that others read best, and its config. It changes `weights`."""
    family, _ = describe(config)
    if family.model_type == "qwen2" and not is_qwen2(tokenizer):
        describe = functools.partial(describe, unfit=["qwen2"])
        config = _tried(_with_output_biases, config, weights, describe)
    for key, rewrite in _REWRITES.items():
        if key in ignored_by_vllm(describe(config)[1]):
            config = _tried(rewrite, config, weights, describe)
    return config, *describe(config)


def _tried(
    rewrite: Rewrite, config: Experiment, weights: Weights, describe: Describe
) -> Experiment:
    """Keeps a rewrite if it gives another config.json. A layer's brackets may prevent that."""
    new_weights = dict(weights)
    new_config = rewrite(config, new_weights)
    try:
        if describe(new_config)[1] == describe(config)[1]:
            return config
    except UserError:
        return config
    weights.update(new_weights)
    return new_config


def _with_output_biases(config: Experiment, weights: Weights) -> Experiment:
    """With an output bias of zeros, a Qwen2 that has no window is a Llama."""
    _add_zero_biases(weights, "o")
    return config.override({"attention.bias": "all"})


def _with_qkv_biases(config: Experiment, weights: Weights) -> Experiment:
    _add_zero_biases(weights, "qkv")
    return config.override({"attention.bias": "qkv"})


def _add_zero_biases(weights: Weights, parts: str) -> None:
    for path, matrix in list(weights.items()):
        layer, _, part = path.rpartition("/w_")
        if part in tuple(parts):
            weights[f"{layer}/b_{part}"] = Deferred.of(np.zeros(matrix.shape[-1], np.float32))


def _untied(config: Experiment, weights: Weights) -> Experiment:
    weights.setdefault("symbols/unembedding", weights["symbols/embedding"])
    return config.override({"model.tie_embeddings": False})


def _with_olmoe_epsilon(config: Experiment, weights: Weights) -> Experiment:
    """RMSNorm gives the same for x and ε as for c·x and c²·ε, so every norm's input is scaled."""
    config = _untied(config, weights)
    factor = np.float32((_OLMOE_EPSILON / config.norm.epsilon) ** 0.5)
    into_residual, into_qk_norm = ("embedding", "w_o", "b_o", "w_out"), ("w_q", "b_q", "w_k", "b_k")
    for path, array in list(weights.items()):
        if path.rpartition("/")[2] in (*into_residual, *into_qk_norm):
            weights[path] = array.map(functools.partial(np.multiply, factor), np.float32)
    return config.override({"norm.epsilon": _OLMOE_EPSILON})


def _with_interleaved_rope(config: Experiment, weights: Weights) -> Experiment:
    """Puts the two channels of each turning pair side by side, in the queries and the key alike."""

    def interleaved(heads: int, turning: int, array: np.ndarray) -> np.ndarray:
        by_head = array.reshape(*array.shape[:-1], heads, -1)
        order = np.arange(by_head.shape[-1])
        order[-turning:] = order[-turning:].reshape(2, -1).T.ravel()
        return by_head[..., order].reshape(array.shape)

    for path, array in list(weights.items()):
        layer, _, name = path.rpartition("/")
        if name in ("w_q", "w_q_up", "w_k_rotary", "b_k_rotary"):
            turning = weights[f"{layer}/w_k_rotary"].shape[-1]
            queries = weights.get(f"{layer}/w_q") or weights[f"{layer}/w_q_up"]
            all_turning = queries.shape[-1] - weights[f"{layer}/w_k_up"].shape[-1]
            heads = 1 if name.endswith("k_rotary") else all_turning // turning
            weights[path] = array.map(functools.partial(interleaved, heads, turning), array.dtype)
    return config.override({"attention.rotary_interleaved": True})


_REWRITES: Mapping[str, Rewrite] = {
    "rms_norm_eps": _with_olmoe_epsilon,
    "tie_word_embeddings": _untied,
    "rope_interleave": _with_interleaved_rope,
    "qkv_bias": _with_qkv_biases,
}
