"""DeepSeek's families, and those of GLM and Kimi, which share their experts."""

from moe_transformer.core.registry import register
from moe_transformer.interop.families.llama import llama
from moe_transformer.interop.families.usual import (
    FULL,
    GATED,
    LINEAR,
    NO_IDS,
    each,
    numbered_experts,
)
from moe_transformer.interop.family import Family, Tensor

_SHARED_EXPERTS = each("mlp.shared_experts.%s.weight", "moe: shared/%s", GATED)
_GLM = {"vocab_size": 154880, "max_position_embeddings": 202752, "rms_norm_eps": 1e-5}
_GLM |= {"qk_nope_head_dim": 192, "v_head_dim": 256, "n_group": 1, "topk_group": 1}


@register.family
def glm4_moe() -> Family:
    """GLM-4.5: DeepSeek-V3's experts, after ordinary attention with partial RoPE."""
    return llama().but(
        model_type="glm4_moe",
        architecture="Glm4MoeForCausalLM",
        defaults={**NO_IDS, "vocab_size": 151552, "intermediate_size": 10944}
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
            *each("self_attn.%s", "attention: %s", single),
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
def glm4_moe_lite() -> Family:
    """GLM-4.7-Flash: DeepSeek-V3, with a list of which blocks are dense."""
    return deepseek_v3().but(
        model_type="glm4_moe_lite",
        architecture="Glm4MoeLiteForCausalLM",
        defaults={**_GLM, "hidden_size": 2048, "intermediate_size": 10240, "q_lora_rank": 768}
        | {"num_hidden_layers": 47, "num_attention_heads": 20, "num_key_value_heads": 20}
        | {"moe_intermediate_size": 1536, "n_routed_experts": 64, "num_experts_per_tok": 4}
        | {"routed_scaling_factor": 1.8, "first_k_dense_replace": 1, "mlp_layer_types": None},
    )


@register.family
def deepseek_v32() -> Family:
    """DeepSeek-V3 with sparse attention."""
    indexer = {"w_q": "wq_b.weight", "w_k": "wk.weight", "w_heads": "weights_proj.weight"}
    indexer |= {"k_norm/scale": "k_norm.weight", "k_norm/bias": "k_norm.bias"}
    return deepseek_v3().but(
        model_type="deepseek_v32",
        architecture="DeepseekV32ForCausalLM",
        defaults={"max_position_embeddings": 163840, "mlp_layer_types": None}
        | {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64, "rope_interleave": ...},
        implied={"rope_interleave": True},
        keys={
            "index_topk": "mla.index_top_k",
            "index_head_dim": "mla.index_size",
            "index_n_heads": "mla.index_heads",
        },
        fixed={"rope_interleave": True},
        fixed_by_layer={"layer_types": "indexed_attention"},
        tensors=[
            *each("self_attn.indexer.%s", "attention: indexer/%s", indexer),
            *deepseek_v3().tensors,
        ],
    )


@register.family
def glm_moe_dsa() -> Family:
    """GLM-5: DeepSeek-V3.2, whose indexer turns neighbouring channels."""
    return deepseek_v32().but(
        model_type="glm_moe_dsa",
        architecture="GlmMoeDsaForCausalLM",
        defaults={**_GLM, "hidden_size": 6144, "intermediate_size": 12288, "q_lora_rank": 2048}
        | {"num_hidden_layers": 78, "num_attention_heads": 64, "num_key_value_heads": 64}
        | {"index_n_heads": 32},
        settings={"mla.index_interleaved": True},
        fixed={"indexer_rope_interleave": True, "index_topk_freq": 1},
        fixed_by_layer={"indexer_types": "full"},
    )


@register.family
def kimi_linear() -> Family:
    """Kimi delta attention, and latent attention without positions in every fourth block."""
    spellings = {"max_position_embeddings": "model_max_length", "n_group": "num_expert_group"}
    spellings |= {"norm_topk_prob": "moe_renormalize", "n_shared_experts": "num_shared_experts"}
    spellings |= {"num_experts_per_tok": "num_experts_per_token"}
    unread = *spellings, "n_routed_experts", "rope_theta", "rope_scaling", "rope_interleave"
    plain = {f"w_{part}": f"{part}_proj" for part in "qkvo"} | {"w_beta": "b_proj"}
    plain |= {"w_gate_down": "g_a_proj", "w_gate_up": "g_b_proj", "norm/scale": "o_norm"}
    taps = {f"{part}_taps": f"{part}_conv1d" for part in "qkv"}
    sparse = {f"shared/{ours}": f"shared_experts.{own}.weight" for ours, own in GATED.items()}
    sparse |= {"router/bias": "gate.e_score_correction_bias"}

    def decays(module: str, *, renamed: bool) -> list[Tensor]:
        names = {"w_decay_down": "f_a_proj.weight", "w_decay_up": "f_b_proj.weight"}
        return [
            *each(f"{module}.%s", "kda: %s", names | {"b_decay": "dt_bias"}, renamed=renamed),
            Tensor(f"{module}.A_log", "kda: log_rate", unit_axes=(0, 1, 3), renamed=renamed),
        ]

    return deepseek_v3().but(
        model_type="kimi_linear",
        architecture="KimiLinearForCausalLM",
        defaults={"vocab_size": 163840, "hidden_size": 2304, "intermediate_size": 9216}
        | {"num_hidden_layers": 27, "num_attention_heads": 32, "num_key_value_heads": 32}
        | {"model_max_length": 1048576, "rms_norm_eps": 1e-5, "q_lora_rank": None}
        | {"moe_intermediate_size": 1024, "num_experts": 256, "num_experts_per_token": 8}
        | {"num_shared_experts": 1, "num_expert_group": 1, "topk_group": 1}
        | {"moe_renormalize": True, "routed_scaling_factor": 2.446, "first_k_dense_replace": 1}
        | {"layer_types": None, "mlp_layer_types": None, "num_nextn_predict_layers": 0}
        | {"linear_head_dim": 128, "linear_num_heads": 32, "linear_conv_kernel_dim": 4}
        | {"pad_token_id": 163839, "bos_token_id": 163584, "eos_token_id": 163586}
        | dict.fromkeys(unread, ...),
        spellings=spellings | {"num_experts": ...},
        implied={"rope_theta": 1e4},
        keys={
            "linear_head_dim": "kda.key_size",
            "linear_num_heads": "kda.num_heads",
            "linear_conv_kernel_dim": "kda.kernel",
        },
        settings={"attention.rotary": False},
        fixed={"mla_use_nope": True, "moe_router_activation_func": "sigmoid"}
        | {"use_grouped_topk": True, "scoring_func": ..., "topk_method": ...},
        ignored=(*deepseek_v3().ignored, "rope_theta", "rope_scaling"),
        layer_type=lambda shape, index: FULL if index and index % 4 == 0 else LINEAR,
        tensors=[
            *each("self_attn.%s.weight", "kda: %s", plain),
            *each("self_attn.%s.weight", "kda: %s", taps, depthwise=True, renamed=True),
            Tensor("self_attn.conv1d.weight", "kda: q_taps k_taps v_taps", depthwise=True),
            *decays("self_attn", renamed=True),
            *decays("self_attn.forget_gate", renamed=False),
            *numbered_experts(),
            *each("block_sparse_moe.%s", "moe: %s", sparse, renamed=True),
            *each("mlp.%s.weight", "ffn: %s", GATED),
            # As transformers saves a dense block.
            *each("block_sparse_moe.%s.weight", "ffn: %s", GATED, renamed=True),
            *deepseek_v3().tensors,
        ],
    )
