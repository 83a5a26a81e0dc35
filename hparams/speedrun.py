"""Our best recipe for two cores. See docs/results.md."""

from moe_transformer import Experiment, register


@register.hparams
def speedrun() -> Experiment:
    """Our best recipe for 2 cores: n-grams, short convolutions, 32 experts and Muon."""
    return Experiment(
        {
            "model": {"layers": "ngram,(sepconv,global,moe)*2", "hidden_size": 96},
            "attention": {"num_heads": 3, "qk_norm": True},
            "moe": {"num_experts": 32, "k": 2, "hidden_sizes": 96},
            "ngram": {"rows": 8192, "size": 24},
            "data": {"tokenizer": "sentencepiece", "vocab_size": 4096},
            "train": {
                "optimizer": "muon",
                "steps": 1200,
                "batch_size": 16,
                "seq_len": 256,
                "schedule": "wsd",
                "learning_rate": 0.015,
                "warmup_steps": 60,
                "decay_fraction": 0.6,
                "final_fraction": 0.0,
                "log_every": 50,
            },
        }
    )
