"""Qwen's families."""

from moe_transformer.core.registry import register
from moe_transformer.interop.families.llama import llama
from moe_transformer.interop.families.usual import (
    FULL,
    GATED,
    LINEAR,
    NO_IDS,
    ROUTED,
    SLIDING,
    each,
    fused_experts,
)
from moe_transformer.interop.family import Family, Tensor

_QWEN = {"vocab_size": 151936, "max_position_embeddings": 32768}
_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_SOME_LAYERS = {"layer_types": None, "max_window_layers": 28}
_GATED_SHARED_EXPERT = (
    *each("mlp.shared_expert.%s.weight", "moe: shared/%s", GATED),
    Tensor("mlp.shared_expert_gate.weight", "moe: w_shared_gate"),
)


@register.family
def qwen3() -> Family:
    """Dense, with a QK norm."""
    return llama().but(
        model_type="qwen3",
        architecture="Qwen3ForCausalLM",
        defaults={**_QWEN, **NO_IDS, **_WINDOW, **_SOME_LAYERS}
        | {"intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128},
        implied={"use_qk_norm": True},
        layer_type=lambda shape, index: SLIDING if index >= shape.max_window_layers else FULL,
    )


@register.family
def qwen2() -> Family:
    """Dense, with biases on the queries, keys and values. Qwen2.5 shares it."""
    return qwen3().but(
        model_type="qwen2",
        architecture="Qwen2ForCausalLM",
        defaults={"head_dim": None, "attention_bias": ...},
        implied={"use_qk_norm": False, "attention_bias": True, "biased": "qkv"},
        fixed={"use_mrope": False},
    )


@register.family
def qwen3_moe() -> Family:
    """Experts in some or all blocks, and a QK norm."""
    return llama().but(
        model_type="qwen3_moe",
        architecture="Qwen3MoeForCausalLM",
        defaults={**_QWEN, **NO_IDS, **_WINDOW, **ROUTED, "hidden_size": 2048}
        | {"intermediate_size": 6144, "moe_intermediate_size": 768, "num_hidden_layers": 24}
        | {"num_key_value_heads": 4, "num_experts": 128, "norm_topk_prob": False}
        | {"decoder_sparse_step": 1, "mlp_only_layers": None},
        implied={"use_qk_norm": True},
    )


@register.family
def qwen2_moe() -> Family:
    """Experts beside a gated shared expert. Qwen1.5-MoE shares it."""
    return qwen3_moe().but(
        model_type="qwen2_moe",
        architecture="Qwen2MoeForCausalLM",
        defaults={**_SOME_LAYERS, "intermediate_size": 5632, "moe_intermediate_size": 1408}
        | {"num_attention_heads": 16, "num_key_value_heads": 16, "num_experts": 60}
        | {"num_experts_per_tok": 4, "shared_expert_intermediate_size": 5632}
        | {"attention_bias": ..., "qkv_bias": True},
        spellings={"attention_bias": "qkv_bias"},
        implied={"use_qk_norm": False, "biased": "qkv"},
        settings={"moe.shared_gate": True},
        layer_type=lambda shape, i: FULL if i % 2 or i >= shape.max_window_layers else SLIDING,
        tensors=_GATED_SHARED_EXPERT,
    )


@register.family
def qwen3_next() -> Family:
    """The gated delta rule, gated attention, and experts beside a gated shared one."""

    def by_key_head(name: str, arrays: str) -> Tensor:
        return Tensor(f"linear_attn.{name}.weight", f"gated_delta: {arrays}", lambda x: x.key_heads)

    plain = {"log_rate": "A_log", "b_decay": "dt_bias", "norm/scale": "norm.weight"}
    return qwen3_moe().but(
        model_type="qwen3_next",
        architecture="Qwen3NextForCausalLM",
        defaults={"intermediate_size": 5632, "moe_intermediate_size": 512, "num_hidden_layers": 48}
        | {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
        | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
        | {"shared_expert_intermediate_size": 512, "partial_rotary_factor": 0.25}
        | {"layer_types": None, "full_attention_interval": 4, "linear_conv_kernel_dim": 4}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16}
        | {"linear_num_value_heads": 32, **dict.fromkeys((*_WINDOW, "attention_bias"), ...)},
        keys={
            "linear_conv_kernel_dim": "gated_delta.kernel",
            "linear_key_head_dim": "gated_delta.key_size",
            "linear_value_head_dim": "gated_delta.value_size",
            "linear_num_key_heads": "gated_delta.num_key_heads",
            "linear_num_value_heads": "gated_delta.num_heads",
        },
        settings={"moe.shared_gate": True, "attention.gate": True, "norm.zero_centered": True},
        fixed={"use_sliding_window": False},
        layer_type=lambda shape, i: LINEAR if (i + 1) % shape.full_attention_interval else FULL,
        tensors=[
            Tensor("self_attn.q_proj.weight", "attention: w_q w_gate", lambda layer: layer.heads),
            by_key_head("in_proj_qkvz", "w_q w_k w_v w_gate"),
            by_key_head("in_proj_ba", "w_beta w_decay"),
            Tensor(
                "linear_attn.conv1d.weight", "gated_delta: q_taps k_taps v_taps", depthwise=True
            ),
            Tensor("linear_attn.out_proj.weight", "gated_delta: w_o"),
            *each("linear_attn.%s", "gated_delta: %s", plain),
            *_GATED_SHARED_EXPERT,
        ],
    )


@register.family
def qwen3_5_moe_text() -> Family:
    """Qwen3-Next with its projections apart."""
    apart = {"w_q w_k w_v": "qkv", "w_gate": "z", "w_beta": "b", "w_decay": "a"}
    unread = "intermediate_size", "norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"
    return qwen3_next().but(
        model_type="qwen3_5_moe_text",
        architecture="Qwen3_5MoeForCausalLM",
        defaults={"vocab_size": 248320, "num_hidden_layers": 40, "num_experts": 256}
        | {"num_experts_per_tok": 8, **dict.fromkeys(unread, ...)},
        implied={"intermediate_size": 1, "norm_topk_prob": True},
        fixed={"attn_output_gate": True, "mlp_only_layers": []},
        ignored=(
            *("intermediate_size", "mamba_ssm_dtype"),
            *("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),
        ),
        tensors=[
            *each("linear_attn.in_proj_%s.weight", "gated_delta: %s", apart),
            *fused_experts("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
            *(tensor for tensor in qwen3_next().tensors if "in_proj" not in tensor.name),
        ],
    )


@register.family
def qwen3_5_moe() -> Family:
    """The language model of one that has a vision tower. It exports as qwen3_5_moe_text."""
    return qwen3_5_moe_text()
