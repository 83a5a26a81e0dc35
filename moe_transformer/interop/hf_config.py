"""The settings that a Hugging Face config.json means."""

from typing import Any

from moe_transformer.core.config import Experiment, flatten, section_name
from moe_transformer.interop.families.usual import LINEAR, SLIDING
from moe_transformer.interop.family import Family
from moe_transformer.interop.settings import layer_text, shown
from moe_transformer.interop.shape import ACTIVATIONS, Shape
from moe_transformer.models.layer_kinds import stack_sections
from moe_transformer.models.layer_string import parse

SETTINGS = {
    "vocab_size": "data.vocab_size",
    "hidden_size": "model.hidden_size",
    "tie_word_embeddings": "model.tie_embeddings",
    "embedding_multiplier": "model.embedding_multiplier",
    "residual_multiplier": "model.residual_multiplier",
    "rms_norm_eps": "norm.epsilon",
    "num_attention_heads": "attention.num_heads",
    "num_key_value_heads": "attention.num_kv_heads",
    "head_dim": "attention.key_size",
    "v_head_dim": "attention.value_size",
    "use_qk_norm": "attention.qk_norm",
    "attention_multiplier": "attention.scale",
    "rope_theta": "attention.rotary_base",
    "rope_interleave": "attention.rotary_interleaved",
    "attention_dropout": "attention.dropout",
    "sliding_window": "local.window",
    "kv_lora_rank": "mla.kv_rank",
    "q_lora_rank": "mla.q_rank",
    "qk_rope_head_dim": "mla.rotary_size",
    "intermediate_size": "ffn.hidden_size",
    "moe_intermediate_size": "moe.hidden_sizes",
    "num_experts": "moe.num_experts",
    "num_experts_per_tok": "moe.k",
    "norm_topk_prob": "top_k.normalize",
}
"""The fields that are one of our settings under another name."""
GLOBAL_SETTINGS = {
    "global_head_dim": "attention.key_size",
    "num_global_key_value_heads": "attention.num_kv_heads",
    "attention_k_eq_v": "attention.keys_as_values",
    "global_rope_theta": "attention.rotary_base",
    "global_rope_proportion": "attention.rotary_fastest",
}
"""Those that global layers may have apart from local ones."""
LAYER_TYPES = {"local": SLIDING, "gated_delta": LINEAR, "kda": LINEAR}
"""Any other mixer is full attention."""
ROUTERS = {"softmax": "top_k", "sigmoid": "sigmoid"}
FINE_TUNING = {"train.learning_rate": 5e-5, "train.batch_size": 8, "model.remat": "full"}
LONGEST_SEQ_LEN = 1024
_CHOICES = "moe.router", "moe.expert"


def experiment(family: Family, shape: Shape) -> Experiment:
    """The model of this shape, with settings that suit fine-tuning."""
    pairs = zip(shape.block_types(family), shape.feed_forwards(), strict=True)
    blocks = ((_mixer(family, shape, kind), second, *family.last_layers) for kind, second in pairs)
    layers = layer_text([name for block in blocks for name in block])
    settings = {ours: getattr(shape, key) for key, ours in {**SETTINGS, **family.keys}.items()}
    activations = (f"{name}.activation" for name in ("ffn", "moe", "gated_delta", "kda"))
    settings |= dict.fromkeys(activations, ACTIVATIONS[shape.hidden_act]) | {
        "model.layers": layers,
        "model.scale_embeddings": False,
        "model.logit_multiplier": 1 / shape.logits_scaling,
        "data.tokenizer": "huggingface",
        "train.seq_len": min(shape.max_position_embeddings, LONGEST_SEQ_LEN),
    }
    settings |= flatten({"attention": _attention(shape)}) | _experts(shape) | {**family.settings}
    chosen = Experiment({key: value for key, value in settings.items() if key in _CHOICES})
    used = {"model", "data", "train", "ffn"}
    used.update(map(section_name, stack_sections(chosen, parse(layers))))
    return Experiment({k: v for k, v in settings.items() if k.split(".")[0] in used} | FINE_TUNING)


def _mixer(family: Family, shape: Shape, layer_type: str) -> str:
    if layer_type == LINEAR:  # The layer whose settings the family's keys are.
        return family.keys["linear_conv_kernel_dim"].partition(".")[0]
    if shape.kv_lora_rank:
        return "mla"
    if layer_type == SLIDING:
        return "local"
    own = {key: getattr(shape, key) for key in GLOBAL_SETTINGS if key in family.defaults}
    if not shape.attention_k_eq_v:  # As in transformers.
        own.pop("num_global_key_value_heads", None)
    brackets = ",".join(
        f"{GLOBAL_SETTINGS[key].partition('.')[2]}={shown(value)}"
        for key, value in own.items()
        if value
    )
    return f"global[{brackets}]" if brackets else "global"


def _attention(shape: Shape) -> dict[str, Any]:
    own: dict[str, Any] = {"bias": shape.biased if shape.attention_bias else None}
    own["rotary_share"] = shape.rotary_share
    latent_size = shape.kv_lora_rank and shape.qk_nope_head_dim + shape.qk_rope_head_dim
    if shape.rope_scaling:
        own |= shape.rope_scaling.settings(shape.max_position_embeddings, latent_size)
    return own | ({"key_size": shape.qk_nope_head_dim} if latent_size else {})


def _experts(shape: Shape) -> dict[str, Any]:
    router, shared = ROUTERS[shape.scoring_func], shape.shared_expert_intermediate_size
    settings: dict[str, Any] = {
        "moe.router": router,
        "moe.shared_size": shared or (shape.n_shared_experts or 0) * shape.moe_intermediate_size,
        "moe.losses.z": 0,
        "sigmoid.bias_rate": 0,
        f"{router}.scale": shape.routed_scaling_factor,
    }
    if shape.topk_method != "greedy":
        settings[f"{router}.num_groups"] = shape.n_group or 1
        settings[f"{router}.groups_per_token"] = shape.topk_group or 1
    if shape.router_aux_loss_coef is not None:
        # transformers takes one loss over all layers, which is k at an even load. Ours is 1 each.
        share = shape.num_experts_per_tok / max(shape.feed_forwards().count("moe"), 1)
        settings["moe.losses.balance"] = shape.router_aux_loss_coef * share
    return settings
