"""The classic language models. See docs/tensor2tensor.md."""

from moe_transformer import Experiment, register

from .classic_base import EXPERT_ATTENTION, POST_NORM, PRE_NORM, attention_experts, batch, classic

_FRUGAL = {
    **PRE_NORM,
    "model.dropout": 0.0,
    "model.remat": "full",
    "attention.mode": "blockwise",
    "moe.diet": True,
}


def _four(attention: list[str], ffn: str = "sepconv_ffn") -> str:
    """Four layers with these kinds of attention. The third has experts in place of its FFN."""
    return "timing," + ",".join(map(",".join, zip(attention, [ffn, ffn, "moe", ffn], strict=True)))


@register.hparams
def attention_lm_moe_base() -> Experiment:
    """Four post-norm layers of width 1,024, the third with 32 experts."""
    return classic().override(
        {
            "model": {"layers": _four(["global"] * 4, "ffn"), "hidden_size": 1024, "dropout": 0.1},
            "moe.num_experts": 32,
            **POST_NORM,
            **batch(8192, 256),
        }
    )


@register.hparams
def attention_lm_moe_small() -> Experiment:
    """Width 512 and 128 experts: 312M parameters."""
    return attention_lm_moe_base().override({"model.hidden_size": 512, "moe.num_experts": 128})


@register.hparams
def attention_lm_moe_tiny() -> Experiment:
    """The small model with 32 experts."""
    return attention_lm_moe_small().override({"moe.num_experts": 32})


@register.hparams
def attention_lm_no_moe_small() -> Experiment:
    """The small model with no experts: 46M parameters."""
    return attention_lm_moe_small().override({"model.layers": "timing,(global,ffn)*4"})


@register.hparams
def attention_lm_attention_moe_tiny() -> Experiment:
    """Wide dense FFNs, and 128 experts in each attention layer."""
    return attention_lm_moe_small().override(
        {
            "model.layers": f"timing,({EXPERT_ATTENTION},ffn)*4",
            "ffn.hidden_size": 8192,
            **attention_experts(128),
        }
    )


@register.hparams
def attention_lm_moe_large() -> Experiment:
    """Five layers, the fourth with 128 experts of width 4,096."""
    return attention_lm_moe_base().override(
        {
            "model": {"layers": "timing,(global,ffn)*3,global,moe,global,ffn", "dropout": 0.2},
            "attention.num_heads": 16,
            "ffn.hidden_size": 4096,
            "moe": {"num_experts": 128, "hidden_sizes": 4096},
        }
    )


@register.hparams
def attention_lm_moe_large_diet() -> Experiment:
    """The large model with diet experts."""
    return attention_lm_moe_large().override({"moe.diet": True})


@register.hparams
def attention_lm_moe_memory_efficient() -> Experiment:
    """The large model with diet experts, in which every layer is recomputed."""
    return attention_lm_moe_large().override({"attention.num_heads": 8, **_FRUGAL})


@register.hparams
def attention_lm_moe_32b_diet() -> Experiment:
    """1,024 diet experts of width 16,384: 32 * 2^30 weights."""
    return attention_lm_moe_large_diet().override(
        {"moe": {"num_experts": 1024, "hidden_sizes": 16384}}
    )


@register.hparams
def attention_lm_moe_24b_diet() -> Experiment:
    """1,024 diet experts of width 12,288, at half the batch."""
    return attention_lm_moe_32b_diet().override({"moe.hidden_sizes": 12288, **batch(4096, 256)})


@register.hparams
def attention_lm_moe_translation() -> Experiment:
    """Six layers of experts, which read the source before its translation."""
    return attention_lm_moe_base().override(
        {
            "model": {"layers": "timing,(global,moe)*6", "dropout": 0.2, "tie_embeddings": True},
            "train": {"learning_rate": 0.4, "label_smoothing": 0.1},
            **PRE_NORM,
            **batch(8192, 512),
        }
    )


@register.hparams
def attention_lm_moe_unscramble_base() -> Experiment:
    """The dense small model, with one output for each input token."""
    return attention_lm_no_moe_small().override(
        {"attention_lm.inputs": "aligned", "model.dropout": 0.0, **PRE_NORM, **batch(5000, 1024)}
    )


@register.hparams
def attention_lm_moe_base_long_seq() -> Experiment:
    """Sequences of 8,192 tokens, with separable convolutions as the FFNs."""
    return attention_lm_moe_base().override(
        {"model.layers": _four(["global"] * 4), "sepconv_ffn.hidden_size": 2048, **batch(8192)}
    )


@register.hparams
def attention_lm_moe_base_memeff() -> Experiment:
    """Long sequences, with plain FFNs and diet experts, in which every layer is recomputed."""
    layers = _four(["global"] * 4, "ffn")
    return attention_lm_moe_base_long_seq().override({"model.layers": layers, **_FRUGAL})


@register.hparams
def attention_lm_moe_base_local() -> Experiment:
    """Long sequences, with attention in blocks of 128."""
    return attention_lm_moe_base_long_seq().override({"model.layers": _four(["local"] * 4)})


@register.hparams
def attention_lm_moe_base_ae() -> Experiment:
    """Long sequences, with 16 attention experts in each layer."""
    return attention_lm_moe_base_long_seq().override(
        {
            "model.layers": _four([EXPERT_ATTENTION] * 4),
            "train": {"learning_rate": 0.05, "warmup_steps": 10_000},
            **attention_experts(),
        }
    )


@register.hparams
def attention_lm_moe_base_hybrid() -> Experiment:
    """Long sequences, with local attention and attention experts in turn."""
    return attention_lm_moe_base_long_seq().override(
        {"model.layers": _four(["local", EXPERT_ATTENTION] * 2), **attention_experts()}
    )


@register.hparams
def attention_lm_ae_extended() -> Experiment:
    """Attention experts that see each token as four narrow ones."""
    return attention_lm_moe_base_long_seq().override(
        {
            "model.layers": _four([EXPERT_ATTENTION] * 4),
            "expert_attention.expand": 4,
            "expert_attention.expanded_size": 128,
            **attention_experts(),
            **PRE_NORM,
        }
    )


@register.hparams
def attention_lm_hybrid_v2() -> Experiment:
    """Local attention, but for a third layer that chooses 6 of 16 attention experts."""
    return attention_lm_moe_base_long_seq().override(
        {
            "model.layers": _four(["local", "local", EXPERT_ATTENTION, "local"]),
            **attention_experts(k=6),
            **PRE_NORM,
        }
    )


@register.hparams
def attention_lm_11k() -> Experiment:
    """The second hybrid at 11,500 tokens."""
    return attention_lm_hybrid_v2().override(batch(11_500))


@register.hparams
def attention_lm_12k() -> Experiment:
    """The second hybrid at 12,000 tokens."""
    return attention_lm_hybrid_v2().override(batch(12_000))


@register.hparams
def attention_lm_16k() -> Experiment:
    """The second hybrid at 16,384 tokens."""
    return attention_lm_hybrid_v2().override(batch(16_384))
