"""Where each of a Hugging Face model's tensors lies in our arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from moe_transformer.errors import UserError
from moe_transformer.interop.families import GATED_FFN, Family
from moe_transformer.interop.weights import TRAINED_K

_ATTENTION = {
    **{f"w_{part}": f"{part}_proj" for part in "qkvo"},
    **{f"{part}_norm/scale": f"{part}_norm" for part in "qk"},
}
EMBEDDING, UNEMBEDDING = "model.embed_tokens.weight", "lm_head.weight"


def tensor_views(
    family: Family, model: Any, weights: Mapping[str, np.ndarray], vocab_size: int
) -> dict[str, np.ndarray]:
    """By each tensor's name, a view of `weights`: an import writes to it, and an export reads it.

    torch keeps a matrix as `[out, in]`. Both rotate channel i with i + C/2, so nothing is permuted.
    """
    left = {path: array for path, array in weights.items() if not path.endswith(TRAINED_K)}
    tables = {EMBEDDING: "symbols/embedding", UNEMBEDDING: "symbols/unembedding"}
    views = {name: left.pop(path)[:vocab_size] for name, path in tables.items() if path in left}
    modules = {"model.norm": left.pop("decoder_out/norm/scale")}
    for index, (layer,) in enumerate(model.decoder.blocks):
        block, ours = f"model.layers.{index // 2}", f"decoder/{layer}"
        norm = "post_attention_layernorm" if index % 2 else "input_layernorm"
        modules[f"{block}.{norm}"] = left.pop(f"{ours}_pre/norm/scale")
        if layer.startswith("moe"):
            theirs = f"{block}.{family.moe_module}"
            modules[f"{theirs}.gate"] = left.pop(f"{ours}/router/w_logits")
            for path, name in family.expert_matrices.items():
                for expert, w_IxO in enumerate(left.pop(f"{ours}/{path}")):
                    modules[f"{theirs}.experts.{expert}.{name}"] = w_IxO
        else:
            theirs, parts = ("mlp", GATED_FFN) if index % 2 else ("self_attn", _ATTENTION)
            for path, name in parts.items():
                if f"{ours}/{path}" in left:
                    modules[f"{block}.{theirs}.{name}"] = left.pop(f"{ours}/{path}")
    if left:
        raise UserError(f"a {family.model_type} model has no place for {min(left)}.")
    return views | {f"{name}.weight": array.T for name, array in modules.items()}
