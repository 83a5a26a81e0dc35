"""The classic sets of `image_transformer`. See docs/tensor2tensor.md."""

from moe_transformer import Experiment, register

from .classic_base import POST_NORM, balance, classic


@register.hparams
def imagetransformer_base() -> Experiment:
    """Twelve dense layers of width 512, with attention in blocks of 256 intensities."""
    return classic().override(
        {
            "model": {"name": "image_transformer", "layers": "timing_nd,(local,ffn)*12"},
            "local.window": 256,
            "ffn.hidden_size": 512,
            "moe.losses": balance(0.001),
            "data.tokenizer": "bytes",
            "train": {"batch_size": 1, "seq_len": 32 * 32 * 3, "warmup_steps": 4000},
            **POST_NORM,
        }
    )


@register.hparams
def imagetransformer_base_10l_16h_big_dr01_imgnet() -> Experiment:
    """Ten dense layers of width 1,024, with dropout."""
    return imagetransformer_base().override(
        {
            "model": {"layers": "timing_nd,(local,ffn)*10", "hidden_size": 1024, "dropout": 0.1},
            "attention.num_heads": 16,
            "ffn.hidden_size": 4096,
        }
    )


@register.hparams
def imagetransformer_base_10l_16h_big_dr01_moe_imgnet() -> Experiment:
    """Eight layers of width 1,024. The third and the last choose 4 of 64 experts."""
    return imagetransformer_base_10l_16h_big_dr01_imgnet().override(
        {
            "model.layers": "timing_nd,(local,ffn)*2,local,moe,(local,ffn)*4,local,moe",
            "moe": {"num_experts": 64, "k": 4, "hidden_sizes": 4096, "losses": balance(0.03)},
            "train.warmup_steps": 16_000,
        }
    )


@register.hparams
def imagetransformer_moe_tiny() -> Experiment:
    """Three layers of width 64, the second with 16 experts."""
    return imagetransformer_base().override(
        {
            "model": {"layers": "timing_nd,local,ffn,local,moe,local,ffn", "hidden_size": 64},
            "moe": {"num_experts": 16, "hidden_sizes": 1024, "losses": balance(0.01)},
        }
    )


@register.hparams
def imagetransformer2d_base() -> Experiment:
    """Eight dense layers, with attention in blocks of 16 by 16 intensities."""
    return imagetransformer_base().override(
        {
            "model.layers": "timing_nd,(local_2d,ffn)*8",
            "local_2d": {
                "block_height": 16,
                "block_width": 16,
                "flange_height": 16,
                "flange_width": 32,
            },
            "moe": {"num_experts": 64, "losses": balance(0.01)},
        }
    )
