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
