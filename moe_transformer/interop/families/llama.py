"""Llama, and the families that keep its attention."""

from moe_transformer.core.registry import register
from moe_transformer.interop.families.usual import (
    FULL,
    NO_IDS,
    ONE_SIZE,
    ROUTED,
    SLIDING,
    fused_experts,
    numbered_experts,
)
from moe_transformer.interop.family import Family, Tensor


@register.family
def llama() -> Family:
    """Llama 1 to 3.x, and SmolLM."""
    defaults = {
        **{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008},
        **{"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": None},
        **{"head_dim": None, "attention_bias": False, "attention_dropout": 0.0},
        **{"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False},
        **{"rope_theta": 1e4, "rope_scaling": None, "max_position_embeddings": 2048},
        **{"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2},
    }
    return Family(model_type="llama", architecture="LlamaForCausalLM", defaults=defaults)


@register.family
def mistral() -> Family:
    """Llama with a sliding window."""
    return llama().but(
        model_type="mistral",
        architecture="MistralForCausalLM",
        defaults={"intermediate_size": 14336, "max_position_embeddings": 131072}
        | {"num_key_value_heads": 8, "sliding_window": 4096, "attention_bias": ...},
        implied={"use_sliding_window": True},
    )


@register.family
def mixtral() -> Family:
    """Mistral with experts."""
    return mistral().but(
        model_type="mixtral",
        architecture="MixtralForCausalLM",
        defaults={**ROUTED, "num_local_experts": 8, "num_experts_per_tok": 2}
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
        spellings=ONE_SIZE,
        implied={"norm_topk_prob": True},
        tensors=numbered_experts(),
    )


@register.family
def olmoe() -> Family:
    """Experts, and a QK norm over all heads."""
    return llama().but(
        model_type="olmoe",
        architecture="OlmoeForCausalLM",
        defaults={**ROUTED, "vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 2048}
        | {"num_hidden_layers": 16, "num_attention_heads": 16, "max_position_embeddings": 4096}
        | {"rms_norm_eps": 1e-5, "pad_token_id": 1, "bos_token_id": None, "eos_token_id": 50279}
        | {"num_experts": 64, "norm_topk_prob": False, "router_aux_loss_coef": 0.01},
        spellings={"moe_intermediate_size": "intermediate_size"},
        implied={"use_qk_norm": True},
        settings={"attention.qk_norm_scope": "all_heads"},
    )


@register.family
def granitemoe() -> Family:
    """Experts, and four multipliers."""
    multipliers = "embedding_multiplier", "residual_multiplier", "attention_multiplier"
    own = "block_sparse_moe."
    return llama().but(
        model_type="granitemoe",
        architecture="GraniteMoeForCausalLM",
        defaults={**ROUTED, "num_local_experts": 8, "num_experts_per_tok": 2}
        | dict.fromkeys((*multipliers, "logits_scaling"), 1.0),
        spellings=ONE_SIZE,
        implied={"norm_topk_prob": True},
        tensors=[
            Tensor(f"{own}router.layer.weight", "moe: router/w_logits", renamed=True),
            Tensor(f"{own}router.weight", "moe: router/w_logits"),
            *fused_experts(f"{own}input_linear.weight", f"{own}output_linear.weight", renamed=True),
            *fused_experts(f"{own}experts.gate_up_proj", f"{own}experts.down_proj"),
        ],
    )


@register.family
def gpt_oss() -> Family:
    """Attention sinks, a window in every other block, and clamped experts with biases."""

    def interleaved(name: str, arrays: str) -> Tensor:
        return Tensor(f"mlp.experts.{name}", arrays, lambda x: x.w_in.shape[-1], transposed=False)

    yarn = {"rope_type": "yarn", "factor": 32.0, "truncate": False}
    return llama().but(
        model_type="gpt_oss",
        architecture="GptOssForCausalLM",
        defaults={**ROUTED, **NO_IDS, "vocab_size": 201088, "hidden_size": 2880}
        | {"intermediate_size": 2880, "num_hidden_layers": 36, "num_attention_heads": 64}
        | {"num_key_value_heads": 8, "head_dim": 64, "attention_bias": True, "hidden_act": ...}
        | {"sliding_window": 128, "layer_types": None, "rms_norm_eps": 1e-5, "rope_theta": 1.5e5}
        | {"rope_scaling": yarn | {"original_max_position_embeddings": 4096}}
        | {"max_position_embeddings": 131072, "num_local_experts": 128, "num_experts_per_tok": 4}
        | {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
        spellings=ONE_SIZE,
        implied={"norm_topk_prob": True, "use_sliding_window": True, "hidden_act": "silu"},
        keys={"swiglu_limit": "moe.swiglu_limit", "swiglu_alpha": "moe.swiglu_alpha"},
        settings={"attention.sink": "learned", "moe.bias": True, "top_k.bias": True},
        ignored=("experts_per_token", "initial_context_length", "hidden_act"),
        layer_type=lambda shape, index: FULL if index % 2 else SLIDING,
        tensors=[
            Tensor("self_attn.sinks", "attention: sink"),
            Tensor("mlp.router.weight", "moe: router/w_logits"),
            Tensor("mlp.router.bias", "moe: router/b_logits"),
            interleaved("gate_up_proj", "moe: w_gate w_in"),
            interleaved("gate_up_proj_bias", "moe: b_gate b_in"),
            Tensor("mlp.experts.down_proj", "moe: w_out", transposed=False),
            Tensor("mlp.experts.down_proj_bias", "moe: b_out", transposed=False),
        ],
    )


@register.family
def minimax_m2() -> Family:
    """Sigmoid routing, a QK norm over all heads, and partial RoPE."""
    bias = "e_score_correction_bias"
    return mixtral().but(
        model_type="minimax_m2",
        architecture="MiniMaxM2ForCausalLM",
        defaults={"vocab_size": 200064, "hidden_size": 3072, "intermediate_size": 1536}
        | {"num_hidden_layers": 62, "num_attention_heads": 48, "head_dim": 128}
        | {"max_position_embeddings": 196608, "rms_norm_eps": 1e-6, "rope_theta": 5e6}
        | {"partial_rotary_factor": 1.0, "rotary_dim": None, "sliding_window": ...}
        | {"num_local_experts": 256, "num_experts_per_tok": 8}
        | {"bos_token_id": 200034, "eos_token_id": 200020},
        implied={"scoring_func": "sigmoid", "use_qk_norm": True},
        settings={"attention.qk_norm_scope": "all_heads"},
        fixed={"scoring_func": "sigmoid", "use_routing_bias": True, "shared_intermediate_size": 0}
        | {"use_qk_norm": True, "qk_norm_type": "per_layer"},
        fixed_by_layer={"attn_type_list": 1},
        ignored=("auto_map", "use_mtp", "num_mtp_modules", "mtp_transformer_layers"),
        tensors=[
            *numbered_experts(),
            Tensor(f"block_sparse_moe.{bias}", "moe: router/bias", renamed=True),
            Tensor(f"mlp.{bias}", "moe: router/bias"),
        ],
    )
