"""Language models that train on a laptop."""

from moe_transformer import Experiment, register


@register.hparams
def attention_lm_moe_debug() -> Experiment:
    """A tiny model of bytes that trains in seconds."""
    return Experiment(
        {
            "model": {"layers": "global,ffn,global,moe", "hidden_size": 64},
            "attention": {"num_heads": 4},
            "ffn": {"hidden_size": 128},
            "moe": {"num_experts": 8, "k": 2, "hidden_sizes": 64},
            "data": {"tokenizer": "bytes", "vocab_size": 1024},
            "train": {"steps": 150, "batch_size": 8, "seq_len": 64, "warmup_steps": 10},
        }
    )


@register.hparams
def attention_lm_moe_laptop() -> Experiment:
    """Subwords, and 8 experts in each of 3 blocks: under 2 minutes on 2 cores."""
    return Experiment(
        {
            "model": {"layers": "(global,moe)*3", "hidden_size": 128},
            "attention": {"num_heads": 4},
            "moe": {"num_experts": 8, "k": 2, "hidden_sizes": 128},
            "data": {"tokenizer": "sentencepiece", "vocab_size": 2048},
            "train": {
                "steps": 800,
                "batch_size": 16,
                "seq_len": 128,
                "schedule": "wsd",
                "learning_rate": 3e-3,
                "warmup_steps": 50,
                "decay_fraction": 0.5,
                "final_fraction": 0.0,
                "log_every": 25,
                "checkpoint_every": 200,
            },
        }
    )


@register.hparams
def attention_lm_moe_gpu() -> Experiment:
    """For one GPU of 16 GB or more: 32 experts in each of 6 blocks, in bfloat16."""
    return attention_lm_moe_laptop().override(
        {
            "model": {"layers": "(local,moe,global,moe)*3", "hidden_size": 1024},
            "model.dtype": "bfloat16",
            "attention": {"num_heads": 16, "qk_norm": True},
            "local.window": 256,
            "moe": {"num_experts": 32, "k": 4, "hidden_sizes": 512},
            "data.vocab_size": 16384,
            "train": {"steps": 20_000, "batch_size": 8, "seq_len": 1024, "learning_rate": 1e-3},
            "train.warmup_steps": 500,
            "train.checkpoint_every": 2000,
        }
    )


@register.hparams
def attention_lm_moe_quickstart() -> Experiment:
    """The quickstart: one minute on 2 cores. Most of its lead is from the short convolutions."""
    return attention_lm_moe_laptop().override(
        {
            "model.layers": "(sepconv,global,moe)*2",
            "attention.qk_norm": True,
            "train": {"steps": 1100, "batch_size": 8, "learning_rate": 5e-3},
            "train.log_every": 50,
            "train.checkpoint_every": 400,
        }
    )


@register.hparams
def attention_lm_moe_wikitext() -> Experiment:
    """32 narrow experts, for WikiText-2 on 2 cores."""
    return attention_lm_moe_laptop().override(
        {
            "model": {"layers": "(global,moe)*2", "hidden_size": 64},
            "attention.num_heads": 2,
            "moe": {"num_experts": 32, "hidden_sizes": 64},
            "data.vocab_size": 512,
            "train": {"steps": 1500, "batch_size": 64, "seq_len": 64, "learning_rate": 1e-2},
            "train.eval_every": 375,
            "train.checkpoint_every": 500,
        }
    )


@register.hparams
def attention_lm_moe_wikitext_muon() -> Experiment:
    """For WikiText-2: 64 narrow experts, trained by Muon."""
    return attention_lm_moe_wikitext().override(
        {
            "moe": {"num_experts": 64, "losses": {"balance": 0.03}},
            "train": {"optimizer": "muon", "batch_size": 96, "learning_rate": 1e-2},
        }
    )


@register.hparams
def attention_lm_moe_shakespeare() -> Experiment:
    """Tiny Shakespeare on nanoGPT's CPU budget: bytes, context 64, 1,536,000 training tokens."""
    return attention_lm_moe_laptop().override(
        {
            "model.layers": "(global,moe)*4",
            "moe.hidden_sizes": 176,
            "data.tokenizer": "bytes",
            "train.steps": 2000,
            "train.batch_size": 12,
            "train.seq_len": 64,
            "train.learning_rate": 2e-3,
            "train.warmup_steps": 100,
            "train.log_every": 100,
            "train.checkpoint_every": 500,
        }
    )


@register.hparams
def attention_lm_moe_shakespeare_quick() -> Experiment:
    """nanoGPT's loss on Tiny Shakespeare in seconds: one block, with a short convolution."""
    return attention_lm_moe_shakespeare().override(
        {
            "model.layers": "sepconv,global,moe",
            "attention.qk_norm": True,
            "moe.hidden_sizes": 128,
            "train": {"steps": 350, "learning_rate": 5e-3, "warmup_steps": 20},
        }
    )


@register.hparams
def attention_lm_moe_hybrid() -> Experiment:
    """Local, compressed, LSH and global attention at length 2,048, on 2 cores."""
    return attention_lm_moe_laptop().override(
        {
            "model.layers": "(local,ffn,compressed,moe,lsh,ffn,global,moe)*1",
            "ffn.hidden_size": 256,
            "local.window": 128,
            "compressed.factor": 4,
            "lsh": {"num_buckets": 8, "capacity": 64},
            "train.steps": 400,
            "train.batch_size": 2,
            "train.seq_len": 2048,
        }
    )
