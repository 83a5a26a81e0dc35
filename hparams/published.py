"""Sets with the shapes of published models, for `moe plan` and for pods."""

from moe_transformer import Experiment, register


@register.hparams
def mixtral_8x7b() -> Experiment:
    """The shape of Mixtral 8x7B (Jiang et al., 2024), with a batch of 1M tokens."""
    return Experiment(
        {
            "model": {
                "layers": "(global,moe)*32",
                "hidden_size": 4096,
                "tie_embeddings": False,
                "scale_embeddings": False,
                "dtype": "bfloat16",
                "remat": "full",
            },
            "norm": {"epsilon": 1e-5},
            "attention": {"num_heads": 32, "num_kv_heads": 8, "rotary_base": 1e6},
            "moe": {"num_experts": 8, "k": 2, "hidden_sizes": 14336},
            "data": {"tokenizer": "sentencepiece", "vocab_size": 32000},
            "train": {
                "steps": 100_000,
                "batch_size": 256,
                "seq_len": 4096,
                "learning_rate": 3e-4,
                "beta2": 0.95,
                "warmup_steps": 2000,
            },
        }
    )


@register.hparams
def olmoe_1b_7b() -> Experiment:
    """The shape of OLMoE-1B-7B (Muennighoff et al., 2024)."""
    return mixtral_8x7b().override(
        {
            "model": {"layers": "(global,moe)*16", "hidden_size": 2048},
            "attention": {
                "num_heads": 16,
                "num_kv_heads": 16,
                "rotary_base": 1e4,
                "qk_norm": True,
                "qk_norm_scope": "all_heads",
            },
            "moe": {"num_experts": 64, "k": 8, "hidden_sizes": 1024},
            "top_k.normalize": False,
            "data.vocab_size": 50304,
            "train.learning_rate": 4e-4,
        }
    )


@register.hparams
def deepseek_v3() -> Experiment:
    """The shape of DeepSeek-V3 (2024): 671B parameters, without multi-token prediction's."""
    return mixtral_8x7b().override(
        {
            "model": {"layers": "(mla,ffn)*3,(mla,moe)*58", "hidden_size": 7168},
            "norm.epsilon": 1e-6,
            "attention": {"num_heads": 128, "num_kv_heads": None, "key_size": 128},
            "attention.rotary_base": 1e4,
            "attention.rotary_interleaved": True,
            "mla": {"kv_rank": 512, "q_rank": 1536, "rotary_size": 64},
            "ffn.hidden_size": 18432,
            "moe": {"num_experts": 256, "k": 8, "hidden_sizes": 2048, "shared_size": 2048},
            "moe.router": "sigmoid",
            "sigmoid": {"num_groups": 8, "groups_per_token": 4, "scale": 2.5},
            "data.vocab_size": 129280,
            "train.learning_rate": 2.2e-4,
        }
    )


@register.hparams
def qwen3_next_80b_a3b() -> Experiment:
    """The shape of Qwen3-Next-80B-A3B (2025)."""
    return mixtral_8x7b().override(
        {
            "model": {"layers": "((gated_delta,moe)*3,global,moe)*12", "hidden_size": 2048},
            "norm": {"epsilon": 1e-6, "zero_centered": True},
            "attention": {"num_heads": 16, "num_kv_heads": 2, "key_size": 256, "gate": True},
            "attention.qk_norm": True,
            "attention.rotary_base": 1e7,
            "attention.rotary_share": 0.25,
            "gated_delta": {"num_heads": 32, "num_key_heads": 16, "key_size": 128},
            "moe": {"num_experts": 512, "k": 10, "hidden_sizes": 512, "shared_size": 512},
            "moe.shared_gate": True,
            "data.vocab_size": 151936,
        }
    )


@register.hparams
def gpt_oss_20b() -> Experiment:
    """The shape of gpt-oss-20b (2025), at its length before YaRN."""
    return mixtral_8x7b().override(
        {
            "model": {"layers": "(local,moe,global,moe)*12", "hidden_size": 2880},
            "attention": {"num_heads": 64, "key_size": 64, "bias": "all", "sink": "learned"},
            "attention.rotary_base": 1.5e5,
            "local.window": 128,
            "moe": {"num_experts": 32, "k": 4, "hidden_sizes": 2880, "bias": True},
            "moe.swiglu_limit": 7,
            "top_k.bias": True,
            "data.vocab_size": 201088,
        }
    )
