"""For each body besides the language model: a set that takes seconds, and one for 2 cores."""

from moe_transformer import Experiment, register

from .attention_lm import attention_lm_moe_debug, attention_lm_moe_laptop


@register.hparams
def aligned_debug() -> Experiment:
    """A tiny tagger of bytes that trains in seconds."""
    return attention_lm_moe_debug().override({"model.name": "aligned"})


@register.hparams
def aligned_laptop() -> Experiment:
    """Learns `reverse` in a few minutes."""
    return attention_lm_moe_laptop().override(
        {
            "model": {"name": "aligned", "layers": "timing,(global,moe)*3", "hidden_size": 64},
            "moe.hidden_sizes": 64,
            "data.tokenizer": "bytes",
            "train": {"steps": 2000, "batch_size": 16, "seq_len": 64, "log_every": 100},
            "train.checkpoint_every": 500,
        }
    )


@register.hparams
def transformer_moe_debug() -> Experiment:
    """A tiny encoder and decoder of bytes that train in seconds."""
    return attention_lm_moe_debug().override(
        {
            "model.name": "transformer_moe",
            "model.encoder_layers": "timing,global,ffn",
            "model.layers": "timing,global,cross,moe",
        }
    )


@register.hparams
def transformer_moe_laptop() -> Experiment:
    """Translates Multi30k after half an hour."""
    return attention_lm_moe_laptop().override(
        {
            "model": {
                "name": "transformer_moe",
                "encoder_layers": "timing,global,ffn,global,moe,global,ffn",
                "layers": "timing,global,cross,ffn,global,cross,moe",
                "dropout": 0.1,
            },
            "ffn.hidden_size": 256,
            "moe.num_experts": 4,
            "data.vocab_size": 4096,
            "train": {
                "steps": 4000,
                "batch_size": 32,
                "seq_len": 64,
                "warmup_steps": 200,
                "label_smoothing": 0.1,
                "log_every": 100,
                "checkpoint_every": 1000,
            },
        }
    )


@register.hparams
def multimodel_debug() -> Experiment:
    """A tiny model of text and images that trains in seconds."""
    return transformer_moe_debug().override(
        {
            "model.name": "multimodel",
            "model.encoder_layers": "timing_nd,conv_block+moe",
            "model.preprocess": "none",
            "model.postprocess": "dan",
            "conv_block.filter_size": 64,
            "image_input.channels": 8,
        }
    )


@register.hparams
def multimodel_laptop() -> Experiment:
    """Classifies Fashion-MNIST and BANKING77 with one encoder."""
    return multimodel_debug().override(
        {
            "model": {
                "encoder_layers": "timing_nd,(conv_block+moe)*2",
                "hidden_size": 96,
                "dropout": 0.1,
            },
            "conv_block": {"filter_size": 96, "dropout": 0.1},
            "moe.hidden_sizes": 96,
            "image_input.channels": 32,
            "data": {"tokenizer": "sentencepiece", "vocab_size": 2048},
            "train": {
                "steps": 5000,
                "batch_size": 32,
                "seq_len": 96,
                "schedule": "wsd",
                "warmup_steps": 200,
                "decay_fraction": 0.5,
                "final_fraction": 0.0,
                "log_every": 100,
                "checkpoint_every": 1000,
            },
        }
    )


@register.hparams
def image_transformer_debug() -> Experiment:
    """A tiny model of intensities that trains in seconds."""
    return attention_lm_moe_debug().override(
        {
            "model.name": "image_transformer",
            "model.layers": "timing_nd,local,moe",
            "local.window": 32,
            "train.batch_size": 8,
        }
    )


@register.hparams
def image_transformer_laptop() -> Experiment:
    """Draws Fashion-MNIST by class."""
    return attention_lm_moe_laptop().override(
        {
            "model": {
                "name": "image_transformer",
                "layers": "timing_nd,local,ffn,local,moe,local,ffn",
                "hidden_size": 64,
            },
            "local.window": 64,
            "ffn.hidden_size": 128,
            "moe": {"num_experts": 4, "hidden_sizes": 64},
            "data.tokenizer": "bytes",
            "train": {"steps": 3000, "batch_size": 4, "learning_rate": 5e-3, "log_every": 100},
            "train.checkpoint_every": 1000,
        }
    )
