"""The classic sets of `aligned`, which compare kinds of layer. See docs/tensor2tensor.md."""

from moe_transformer import Experiment, register

from .classic_base import EXPERT_ATTENTION, attention_experts, batch, classic


def _groups(length: int, overhead: float) -> dict[str, object]:
    """Each of 8 groups has `overhead` times its share of a row, in which a key joins two."""
    share = overhead * length / 8
    limits = {"keep": "earliest", "query_capacity": int(share), "capacity": int(2 * share)}
    return {"grouped": {"num_groups": 8, **limits}}


@register.hparams
def aligned_base() -> Experiment:
    """Twice a convolution, attention and an FFN, at width 512."""
    return classic().override(
        {
            "model.name": "aligned",
            "model.layers": "timing,(conv,global,ffn)*2",
            "model.tie_embeddings": True,
            "moe.num_experts": 32,
            **batch(5000),
        }
    )


@register.hparams
def aligned_8k() -> Experiment:
    """The base at 8,192 tokens."""
    return aligned_base().override(batch(8192))


@register.hparams
def aligned_no_timing() -> Experiment:
    """The base with no timing signal."""
    return aligned_base().override({"model.layers": "(conv,global,ffn)*2"})


@register.hparams
def aligned_no_att() -> Experiment:
    """Convolutions and FFNs alone."""
    return aligned_base().override({"model.layers": "(conv,ffn)*2"})


@register.hparams
def aligned_pos_emb() -> Experiment:
    """Learned positions in place of the timing signal."""
    return aligned_base().override(
        {"model.layers": "pos_emb,(conv,global,ffn)*2", "pos_emb.max_length": 5000}
    )


@register.hparams
def aligned_moe() -> Experiment:
    """32 experts in place of each FFN."""
    return aligned_base().override({"model.layers": "timing,(conv,global,moe)*2"})


@register.hparams
def aligned_memory_efficient() -> Experiment:
    """The base, with attention that stores no scores."""
    return aligned_base().override({"attention.mode": "blockwise"})


@register.hparams
def aligned_local() -> Experiment:
    """Attention to a block of 128 tokens, and to the block on each side."""
    return aligned_base().override({"model.layers": "timing,(conv,local,ffn)*2"})


@register.hparams
def aligned_local_1k() -> Experiment:
    """Local attention in blocks of 1,024."""
    return aligned_local().override({"local.window": 1024})


@register.hparams
def aligned_pseudolocal() -> Experiment:
    """Attention masked to 128 tokens on each side."""
    return aligned_base().override(
        {
            "model.layers": "timing,(conv,pseudolocal,ffn)*2",
            "local": {"band": "sliding", "window": 1 + 128},
        }
    )


@register.hparams
def aligned_pseudolocal_256() -> Experiment:
    """Attention masked to 256 tokens on each side."""
    return aligned_pseudolocal().override({"local.window": 1 + 256})


@register.hparams
def aligned_local_expert() -> Experiment:
    """16 attention experts in each layer."""
    return aligned_base().override(
        {"model.layers": f"timing,(conv,{EXPERT_ATTENTION},ffn)*2", **attention_experts()}
    )


@register.hparams
def aligned_lsh() -> Experiment:
    """Attention within 16 hash buckets, each with room for twice its share."""
    return aligned_base().override(
        {
            "model.layers": "timing,(conv,lsh,ffn)*2",
            "lsh": {"num_buckets": 16, "keep": "earliest", "capacity": 626, "query_capacity": 624},
        }
    )


@register.hparams
def aligned_grouped() -> Experiment:
    """Attention within 8 learned groups."""
    return aligned_base().override(
        {"model.layers": "timing,(conv,grouped,ffn)*2", **_groups(5000, overhead=1.25)}
    )


@register.hparams
def aligned_8k_grouped() -> Experiment:
    """Learned groups at 8,192 tokens, with less spare room."""
    return aligned_grouped().override({**batch(8192), **_groups(8192, overhead=1.1)})
