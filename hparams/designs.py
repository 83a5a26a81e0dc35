"""Published designs, with the active parameters and the training of attention_lm_moe_laptop."""

from moe_transformer import Experiment, register

from .attention_lm import attention_lm_moe_laptop


@register.hparams
def deepseek_v3_laptop() -> Experiment:
    """Latent attention, a dense first block, and sigmoid routing beside a shared expert."""
    return attention_lm_moe_laptop().override(
        {
            "model.layers": "mla,ffn,(mla,moe)*2",
            "attention.rotary_interleaved": True,
            "mla": {"kv_rank": 64, "q_rank": 64, "rotary_size": 16},
            "ffn.hidden_size": 280,
            "moe": {"num_experts": 24, "k": 3, "hidden_sizes": 64, "shared_size": 64},
            "moe.router": "sigmoid",
            "sigmoid": {"num_groups": 4, "groups_per_token": 2, "scale": 2.5},
        }
    )


@register.hparams
def qwen3_next_laptop() -> Experiment:
    """The gated delta rule twice and gated attention once, and a gated shared expert."""
    return attention_lm_moe_laptop().override(
        {
            "model.layers": "(gated_delta,moe)*2,global,moe",
            "norm.zero_centered": True,
            "attention": {"num_kv_heads": 1, "gate": True, "qk_norm": True, "rotary_share": 0.25},
            "gated_delta": {"num_key_heads": 2},
            "moe": {"num_experts": 16, "k": 3, "hidden_sizes": 64, "shared_size": 64},
            "moe.shared_gate": True,
        }
    )


@register.hparams
def gpt_oss_laptop() -> Experiment:
    """Attention sinks, a window in every other block, and clamped experts with biases."""
    return attention_lm_moe_laptop().override(
        {
            "model.layers": "local,moe,global,moe,local,moe",
            "attention": {"bias": "all", "sink": "learned"},
            "local.window": 32,
            "moe": {"bias": True, "swiglu_limit": 7},
            "top_k.bias": True,
        }
    )
