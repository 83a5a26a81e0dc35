"""How each kind of Hugging Face model differs from the others. Import and export both read it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

_COMMON = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "attention_dropout": 0.0,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROUTED = {"num_experts_per_tok": 8, "router_aux_loss_coef": 0.001}
GATED_FFN = {"w_gate": "gate_proj", "w_in": "up_proj", "w_out": "down_proj"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architecture: str
    defaults: Mapping[str, Any]
    """Each key that its config.json may set, with the value that transformers gives if not."""
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Its own name for a field of `Shape`, where that differs."""
    implied: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The fields of `Shape` for which it has no key."""
    qk_norm_scope: str | None = None
    moe_module: str = "mlp"
    expert_matrices: Mapping[str, str] = dataclasses.field(default_factory=lambda: GATED_FFN)


LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    defaults=_COMMON | {"intermediate_size": 11008, "max_position_embeddings": 2048},
)
MIXTRAL = Family(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    defaults={
        **_COMMON,
        **_ROUTED,
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    spellings={"num_experts": "num_local_experts", "moe_intermediate_size": "intermediate_size"},
    implied={"norm_topk_prob": True, "use_sliding_window": True},
    moe_module="block_sparse_moe",
    expert_matrices={"w_gate": "w1", "w_in": "w3", "w_out": "w2"},
)
OLMOE = Family(
    model_type="olmoe",
    architecture="OlmoeForCausalLM",
    defaults={
        **_COMMON,
        **_ROUTED,
        "vocab_size": 50304,
        "hidden_size": 2048,
        "intermediate_size": 2048,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 1,
        "bos_token_id": None,
        "eos_token_id": 50279,
        "num_experts": 64,
        "norm_topk_prob": False,
        "router_aux_loss_coef": 0.01,
    },
    spellings={"moe_intermediate_size": "intermediate_size"},
    qk_norm_scope="all_heads",
)
QWEN3_MOE = Family(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    defaults={
        **_COMMON,
        **_ROUTED,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "bos_token_id": None,
        "eos_token_id": None,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "num_experts": 128,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
    qk_norm_scope="head",
)
FAMILIES = {family.model_type: family for family in (LLAMA, MIXTRAL, OLMOE, QWEN3_MOE)}
