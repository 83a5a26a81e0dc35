"""The built-in families. Their defaults are those of transformers."""

from moe_transformer.core.registry import register
from moe_transformer.interop.family import Family, Tensor

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_GATED = {"w_gate": "gate_proj", "w_in": "up_proj", "w_out": "down_proj"}
_ROUTED = {"num_experts_per_tok": 8, "router_aux_loss_coef": 0.001}
_QWEN = {"vocab_size": 151936, "max_position_embeddings": 32768}
_NO_IDS = {"bos_token_id": None, "eos_token_id": None}
_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_SOME_LAYERS = {"layer_types": None, "max_window_layers": 28}
_ONE_SIZE = {"num_experts": "num_local_experts", "moe_intermediate_size": "intermediate_size"}


def _each(name: str, arrays: str, names: dict[str, str]) -> list[Tensor]:
    return [Tensor(name % theirs, arrays % ours) for ours, theirs in names.items()]


def _fused_experts(gate_and_up: str, down: str, *, renamed: bool = False) -> list[Tensor]:
    names = {gate_and_up: "moe: w_gate w_in", down: "moe: w_out"}
    return [Tensor(name, arrays, renamed=renamed) for name, arrays in names.items()]


USUAL_TENSORS = (
    *(Tensor(f"self_attn.{part}_proj.weight", f"attention: w_{part}") for part in "qkvo"),
    *(Tensor(f"self_attn.{part}_proj.bias", f"attention: b_{part}") for part in "qkvo"),
    *(Tensor(f"self_attn.{part}_norm.weight", f"attention: {part}_norm/scale") for part in "qk"),
    *_each("mlp.%s.weight", "ffn: %s", _GATED),
    Tensor("mlp.gate.weight", "moe: router/w_logits"),
    Tensor("mlp.gate.e_score_correction_bias", "moe: router/bias"),
    *_each("mlp.experts.{expert}.%s.weight", "moe: %s", _GATED),
    *_fused_experts("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
)
_SHARED_EXPERTS = _each("mlp.shared_experts.%s.weight", "moe: shared/%s", _GATED)
_GATED_SHARED_EXPERT = (
    *_each("mlp.shared_expert.%s.weight", "moe: shared/%s", _GATED),
    Tensor("mlp.shared_expert_gate.weight", "moe: w_shared_gate"),
)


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
    matrices = {"w_gate": "w1", "w_in": "w3", "w_out": "w2"}
    return mistral().but(
        model_type="mixtral",
        architecture="MixtralForCausalLM",
        defaults={**_ROUTED, "num_local_experts": 8, "num_experts_per_tok": 2}
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
        spellings=_ONE_SIZE,
        implied={"norm_topk_prob": True},
        tensors=[
            Tensor("block_sparse_moe.gate.weight", "moe: router/w_logits", renamed=True),
            *_each("block_sparse_moe.experts.{expert}.%s.weight", "moe: %s", matrices),
        ],
    )


@register.family
def olmoe() -> Family:
    """Experts, and a QK norm over all heads."""
    return llama().but(
        model_type="olmoe",
        architecture="OlmoeForCausalLM",
        defaults={**_ROUTED, "vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 2048}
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
        defaults={**_ROUTED, "num_local_experts": 8, "num_experts_per_tok": 2}
        | dict.fromkeys((*multipliers, "logits_scaling"), 1.0),
        spellings=_ONE_SIZE,
        implied={"norm_topk_prob": True},
        tensors=[
            Tensor(f"{own}router.layer.weight", "moe: router/w_logits", renamed=True),
            Tensor(f"{own}router.weight", "moe: router/w_logits"),
            *_fused_experts(
                f"{own}input_linear.weight", f"{own}output_linear.weight", renamed=True
            ),
            *_fused_experts(f"{own}experts.gate_up_proj", f"{own}experts.down_proj"),
        ],
    )


@register.family
def qwen3() -> Family:
    """Dense, with a QK norm."""
    return llama().but(
        model_type="qwen3",
        architecture="Qwen3ForCausalLM",
        defaults={**_QWEN, **_NO_IDS, **_WINDOW, **_SOME_LAYERS}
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
        defaults={**_QWEN, **_NO_IDS, **_WINDOW, **_ROUTED, "hidden_size": 2048}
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
            *_each("linear_attn.%s", "gated_delta: %s", plain),
            *_GATED_SHARED_EXPERT,
        ],
    )


@register.family
def glm4_moe() -> Family:
    """GLM-4.5: DeepSeek-V3's experts, after ordinary attention with partial RoPE."""
    return llama().but(
        model_type="glm4_moe",
        architecture="Glm4MoeForCausalLM",
        defaults={**_NO_IDS, "vocab_size": 151552, "intermediate_size": 10944}
        | {"num_hidden_layers": 46, "num_attention_heads": 96, "num_key_value_heads": 8}
        | {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5}
        | {"moe_intermediate_size": 1408, "n_routed_experts": 128, "num_experts_per_tok": 8}
        | {"n_shared_experts": 1, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
        | {"first_k_dense_replace": 1, "norm_topk_prob": True, "use_qk_norm": False}
        | {"num_nextn_predict_layers": 1},
        spellings={"num_experts": "n_routed_experts"},
        implied={"biased": "qkv", "scoring_func": "sigmoid"},
        tensors=_SHARED_EXPERTS,
    )


@register.family
def deepseek_v3() -> Family:
    """Latent attention, and sigmoid routing beside shared experts."""
    single = {"w_q_down": "q_a_proj.weight", "b_q_down": "q_a_proj.bias"}
    single |= {"w_q_up": "q_b_proj.weight", "q_norm/scale": "q_a_layernorm.weight"}
    single |= {"kv_norm/scale": "kv_a_layernorm.weight"}
    single |= {"w_kv_down w_k_rotary": "kv_a_proj_with_mqa.weight"}
    single |= {"b_kv_down b_k_rotary": "kv_a_proj_with_mqa.bias"}
    return glm4_moe().but(
        model_type="deepseek_v3",
        architecture="DeepseekV3ForCausalLM",
        defaults={"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432}
        | {"num_hidden_layers": 61, "num_attention_heads": 128, "num_key_value_heads": 128}
        | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "first_k_dense_replace": 3}
        | {"moe_intermediate_size": 2048, "n_routed_experts": 256, "n_group": 8, "topk_group": 4}
        | {"routed_scaling_factor": 2.5, "kv_lora_rank": 512, "q_lora_rank": 1536}
        | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
        | {"rope_interleave": True, "bos_token_id": 0, "eos_token_id": 1}
        | dict.fromkeys(("head_dim", "partial_rotary_factor", "use_qk_norm"), ...),
        implied={"biased": "all"},
        fixed={"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
        ignored=("auto_map", "aux_loss_alpha", "seq_aux", "ep_size", "head_dim", "qk_head_dim"),
        tensors=[
            *_each("self_attn.%s", "attention: %s", single),
            Tensor("self_attn.kv_b_proj.weight", "attention: w_k_up w_v_up", lambda x: x.heads),
            *_SHARED_EXPERTS,
        ],
    )


@register.family
def kimi_k2() -> Family:
    """DeepSeek-V3 under another name. It exports as that."""
    return deepseek_v3()


@register.family
def deepseek_v2() -> Family:
    """Latent attention, and softmax routing beside shared experts."""
    return deepseek_v3().but(
        model_type="deepseek_v2",
        architecture="DeepseekV2ForCausalLM",
        defaults={"vocab_size": 102400, "hidden_size": 4096, "intermediate_size": 11008}
        | {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": None}
        | {"max_position_embeddings": 2048, "first_k_dense_replace": 0, "n_shared_experts": 2}
        | {"moe_intermediate_size": 1407, "n_routed_experts": 64, "num_experts_per_tok": None}
        | {"n_group": None, "topk_group": None, "topk_method": "greedy"}
        | {"routed_scaling_factor": 1.0, "bos_token_id": 1, "eos_token_id": 2}
        | dict.fromkeys(("rope_interleave", "norm_topk_prob", "num_nextn_predict_layers"), ...),
        implied={"rope_interleave": True, "scoring_func": "softmax"},
        # transformers does not normalise these gates, and DeepSeek's own code would.
        fixed={"scoring_func": "softmax", "topk_method": ..., "norm_topk_prob": False},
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
        defaults={**_ROUTED, **_NO_IDS, "vocab_size": 201088, "hidden_size": 2880}
        | {"intermediate_size": 2880, "num_hidden_layers": 36, "num_attention_heads": 64}
        | {"num_key_value_heads": 8, "head_dim": 64, "attention_bias": True, "hidden_act": ...}
        | {"sliding_window": 128, "layer_types": None, "rms_norm_eps": 1e-5, "rope_theta": 1.5e5}
        | {"rope_scaling": yarn | {"original_max_position_embeddings": 4096}}
        | {"max_position_embeddings": 131072, "num_local_experts": 128, "num_experts_per_tok": 4}
        | {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
        spellings=_ONE_SIZE,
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
