"""Gemma 4."""

from moe_transformer.core.registry import register
from moe_transformer.interop.families.llama import llama
from moe_transformer.interop.families.usual import (
    FULL,
    GATED,
    SLIDING,
    each,
    fused_experts,
)
from moe_transformer.interop.family import Family, Tensor


@register.family
def gemma4_text() -> Family:
    """Norms around each layer, global heads of their own shape, and experts beside a dense FFN."""
    norms = {"shared_in": "pre_feedforward_layernorm", "experts_in": "pre_feedforward_layernorm_2"}
    norms |= {"shared_out": "post_feedforward_layernorm_1"}
    norms |= {"experts_out": "post_feedforward_layernorm_2"}
    router = {"router/w_logits": "proj.weight", "router/expert_scales": "per_expert_scale"}
    return llama().but(
        model_type="gemma4_text",
        architecture="Gemma4ForCausalLM",
        defaults={"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216}
        | {"num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4}
        | {"head_dim": 256, "sliding_window": 512, "layer_types": None, "rope_scaling": ...}
        | {"global_head_dim": 512, "num_global_key_value_heads": None, "attention_k_eq_v": False}
        | {"global_rope_theta": 1e6, "global_rope_proportion": 0.25}
        | {"hidden_act": ..., "hidden_activation": "gelu_pytorch_tanh"}
        | {"max_position_embeddings": 131072, "tie_word_embeddings": True}
        | {"enable_moe_block": False, "num_experts": None, "top_k_experts": None}
        | {"moe_intermediate_size": None, "final_logit_softcapping": None}
        | {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1},
        spellings={"hidden_act": "hidden_activation", "num_experts_per_tok": "top_k_experts"}
        | {"shared_expert_intermediate_size": "intermediate_size"},
        implied={"use_sliding_window": True, "use_qk_norm": True, "attention_multiplier": 1.0}
        | {"norm_topk_prob": True, "last_is_full": True},
        keys={"final_logit_softcapping": "model.softcap"},
        settings={"model.scale_embeddings": True, "model.postprocess": "nda"}
        | {"attention.value_norm": True, "moe.branch_norms": True, "top_k.expert_scales": True},
        fixed={"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
        | {"use_bidirectional_attention": "vision"},
        ignored=("vocab_size_per_layer_input", "use_double_wide_mlp"),
        layer_type=lambda shape, index: SLIDING if (index + 1) % 6 else FULL,
        last_layers=("rescale",),
        norms=(
            {"pre": "input_layernorm", "post": "post_attention_layernorm"},
            {"pre": "pre_feedforward_layernorm", "post": "post_feedforward_layernorm"},
        ),
        tensors=[
            *each("%s.weight", "moe: %s_norm/scale", norms),
            *each("router.%s", "moe: %s", router | {"routing_norm/scale": "scale"}),
            *each("mlp.%s.weight", "moe: shared/%s", GATED),
            *fused_experts("experts.gate_up_proj", "experts.down_proj"),
            Tensor("layer_scalar", "rescale: factor"),
        ],
    )


@register.family
def gemma4() -> Family:
    """The language model of one that has vision or audio towers. It exports as gemma4_text."""
    return gemma4_text()
