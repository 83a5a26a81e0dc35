"""The classic sets of `transformer_moe` and `multimodel`. See docs/tensor2tensor.md."""

from moe_transformer import Experiment, register

from .classic_base import POST_NORM, batch, classic


@register.hparams
def transformer_moe_base() -> Experiment:
    """Five dense layers of width 512 in the encoder, and five in the decoder."""
    return classic().override(
        {
            "model": {
                "name": "transformer_moe",
                "encoder_layers": "timing,(global,ffn)*5",
                "layers": "timing,(global,cross,ffn)*5",
                "dropout": 0.1,
                "tie_embeddings": True,
            },
            "moe.num_experts": 64,
            **batch(4096, 2001),
        }
    )


@register.hparams
def transformer_moe_8k() -> Experiment:
    """Width 1,024 at 8,192 tokens, with separable convolutions as the FFNs."""
    return transformer_moe_base().override(
        {
            "model.encoder_layers": "timing,(global,sepconv_ffn)*5",
            "model.layers": "timing,(global,cross,sepconv_ffn)*5",
            "model.hidden_size": 1024,
            "sepconv_ffn.hidden_size": 2048,
            **batch(8192),
        }
    )


@register.hparams
def transformer_moe_12k() -> Experiment:
    """The wide model at 12,000 tokens."""
    return transformer_moe_8k().override(batch(12_000))


@register.hparams
def transformer_moe_2k() -> Experiment:
    """The wide model at 2,048 tokens, with 64 experts in the decoder's third layer."""
    return transformer_moe_8k().override(
        {
            "model.layers": "timing,(global,cross,sepconv_ffn)*2,global,cross,moe,"
            "(global,cross,sepconv_ffn)*2",
            **batch(2048),
        }
    )


@register.hparams
def transformer_moe_8k_lm() -> Experiment:
    """The wide decoder alone, as a language model with 64 experts in its third layer."""
    return transformer_moe_8k().override(
        {
            "model.name": "attention_lm_moe",
            "model.encoder_layers": None,
            "model.layers": "timing,(global,sepconv_ffn)*2,global,moe,(global,sepconv_ffn)*2",
        }
    )


@register.hparams
def transformer_moe_prepend_8k() -> Experiment:
    """Local and compressed attention in turn and 256 experts, with the input before the target."""
    return transformer_moe_8k_lm().override(
        {
            "model.layers": "timing,local,sepconv_ffn,compressed,sepconv_ffn,local,moe,"
            "compressed,sepconv_ffn,local,sepconv_ffn",
            "local.window": 256,
            "compressed.factor": 3,
            "moe.num_experts": 256,
        }
    )


@register.hparams
def multimodel_base() -> Experiment:
    """Four layers of convolutions beside 30 experts, and four of an attention decoder."""
    return classic().override(
        {
            "model": {
                "name": "multimodel",
                "encoder_layers": "timing_nd,(conv_block+moe)*4",
                "layers": "timing,(global,cross,ffn)*2,global,cross,moe,global,cross,ffn",
                "dropout": 0.1,
            },
            "conv_block": {"filter_size": 2048, "dropout": 0.1},
            "attention.dropout": 0.1,
            "ffn.dropout": 0.1,
            "moe.num_experts": 30,
            "train": {
                "warmup_steps": 4000,
                "beta1": 0.85,
                "beta2": 0.997,
                "epsilon": 1e-6,
                "weight_decay": 1e-6,
                "clip_norm": 2.0,
                "label_smoothing": 0.1,
            },
            **POST_NORM,
            **batch(2048, 256),
        }
    )


@register.hparams
def multimodel_tiny() -> Experiment:
    """Two layers of width 128 in each stack."""
    return multimodel_base().override(
        {
            "model.encoder_layers": "timing_nd,(conv_block+moe[hidden_sizes=512])*2",
            "model.layers": "timing,global,cross,moe,global,cross,ffn",
            "model.hidden_size": 128,
            "conv_block.filter_size": 512,
            "ffn.hidden_size": 512,
            **batch(512, 256),
        }
    )
