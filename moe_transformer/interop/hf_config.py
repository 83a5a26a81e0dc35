"""A Hugging Face config.json, as one typed record for all families, and the settings it means."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
from pydantic import NonNegativeFloat, PositiveFloat

from moe_transformer.config import Count, Experiment, Rate
from moe_transformer.errors import UserError
from moe_transformer.interop.families import FAMILIES, LLAMA, OLMOE, Family
from moe_transformer.interop.settings import layer_text

SETTINGS = {
    "vocab_size": "data.vocab_size",
    "hidden_size": "model.hidden_size",
    "tie_word_embeddings": "model.tie_embeddings",
    "rms_norm_eps": "norm.epsilon",
    "num_attention_heads": "attention.num_heads",
    "num_key_value_heads": "attention.num_kv_heads",
    "head_dim": "attention.key_size",
    "rope_theta": "attention.rotary_base",
    "attention_dropout": "attention.dropout",
    "sliding_window": "local.window",
    "intermediate_size": "ffn.hidden_size",
    "moe_intermediate_size": "moe.hidden_sizes",
    "num_experts": "moe.num_experts",
    "num_experts_per_tok": "moe.k",
    "norm_topk_prob": "top_k.normalize",
}
"""The fields that are one of our settings under another name."""
ACTIVATIONS = {
    "silu": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "swish": "silu",
}
FINE_TUNING = {"train.learning_rate": 5e-5, "train.batch_size": 8, "model.remat": "full"}
LONGEST_SEQ_LEN = 1024

# Features that are not implemented, each with the value that switches it off.
_OFF = {
    "attention_bias": False,
    "mlp_bias": False,
    "router_jitter_noise": 0,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "is_causal": True,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
}
# Keys that say how a model was made, stored or called, and not what it computes.
_NOTES = {
    *("model_type", "transformers_version", "dtype", "torch_dtype", "initializer_range"),
    *("use_cache", "return_dict", "output_router_logits", "output_attentions"),
    *("output_hidden_states", "pretraining_tp", "chunk_size_feed_forward", "max_window_layers"),
    *("id2label", "label2id", "is_llama_config", "transformers.js_config"),
}
_EXPERT_COUNTS = "num_experts", "num_local_experts"


class Shape(pydantic.BaseModel, strict=True, frozen=True, allow_inf_nan=False):
    """Under Qwen3-MoE's names. A default is what a family without that key does."""

    vocab_size: Count
    hidden_size: Count
    num_hidden_layers: Annotated[int, pydantic.Field(ge=1, le=1000)]
    num_attention_heads: Count
    num_key_value_heads: Count | None
    head_dim: Count | None
    intermediate_size: Count
    hidden_act: str
    rms_norm_eps: PositiveFloat
    rope_theta: PositiveFloat
    attention_dropout: Rate
    tie_word_embeddings: bool
    max_position_embeddings: Count
    pad_token_id: int | None
    bos_token_id: int | None
    eos_token_id: int | list[int] | None
    use_sliding_window: bool = False
    sliding_window: pydantic.NonNegativeInt | None = None
    num_experts: Annotated[int, pydantic.Field(ge=0, le=2**16)] = 0
    num_experts_per_tok: Count = 1
    moe_intermediate_size: Count = 1
    norm_topk_prob: bool = False
    router_aux_loss_coef: NonNegativeFloat = 0.0
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    @property
    def slides(self) -> bool:
        return self.use_sliding_window and self.sliding_window is not None

    def feed_forwards(self) -> list[str]:
        """Our name for each block's second layer."""
        dense, step = self.mlp_only_layers or (), self.decoder_sparse_step
        return [
            "moe" if self.num_experts and i not in dense and (i + 1) % step == 0 else "ffn"
            for i in range(self.num_hidden_layers)
        ]


def read_shape(given: Mapping[str, Any]) -> tuple[Family, Shape]:
    """Every key is used, or known to change nothing, or refused."""
    model_type = given.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(
            f"{_shown('model_type', model_type)} is not implemented. "
            f"These are: {', '.join(FAMILIES)}."
        )
    family = FAMILIES[model_type]
    keys = _respelled(family, given)
    values = {**family.defaults, **family.implied}
    values |= {key: keys.pop(key) for key in family.defaults if key in keys}
    values |= {field: values[key] for field, key in family.spellings.items()}
    try:
        shape = Shape(**values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = family.spellings.get(field := str(first["loc"][0]), field)
        raise UserError(
            f"{_shown(key, values[key])} {first['msg'].removeprefix('Input ')}."
        ) from None

    kind = "sliding_attention" if shape.slides else "full_attention"
    accepted = _OFF | {
        "architectures": [family.architecture],
        "layer_types": [kind] * shape.num_hidden_layers,
    }
    if refused := [
        _shown(key, value)
        for key, value in keys.items()
        if value not in (None, accepted.get(key)) and key not in _NOTES and key[:1] != "_"
    ]:
        verb = "are" if len(refused) > 1 else "is"
        raise UserError(
            f"{', '.join(refused)} {verb} not implemented for {model_type}. If a key does not "
            "change what the model computes, remove it from a copy of the model's folder."
        )
    _require_consistent(family, shape)
    return family, shape


def experiment(family: Family, shape: Shape) -> Experiment:
    """The model of this shape, with settings that suit fine-tuning."""
    attention, kinds = "local" if shape.slides else "global", shape.feed_forwards()
    settings = {setting: getattr(shape, field) for field, setting in SETTINGS.items()}
    # transformers takes one loss over all layers, which is k at an even load. Ours is 1 a layer.
    balance = shape.router_aux_loss_coef * shape.num_experts_per_tok / max(kinds.count("moe"), 1)
    settings |= {
        "model.layers": layer_text([name for kind in kinds for name in (attention, kind)]),
        "model.scale_embeddings": False,
        "attention.qk_norm": bool(family.qk_norm_scope),
        "attention.qk_norm_scope": family.qk_norm_scope or "head",
        "ffn.activation": ACTIVATIONS[shape.hidden_act],
        "moe.activation": ACTIVATIONS[shape.hidden_act],
        "moe.router": "top_k",
        "moe.losses.balance": balance,
        "moe.losses.z": 0,
        "data.tokenizer": "huggingface",
        "train.seq_len": min(shape.max_position_embeddings, LONGEST_SEQ_LEN),
    }
    used = {attention, *kinds, *["top_k"] * ("moe" in kinds)}
    unused = {"local", "moe", "top_k"} - used
    return Experiment(
        {k: v for k, v in settings.items() if k.split(".")[0] not in unused} | FINE_TUNING
    )


def _respelled(family: Family, given: Mapping[str, Any]) -> dict[str, Any]:
    """Releases of transformers differ in where they put the rotary base and the expert count."""
    keys = dict(given)
    for name in ("rope_parameters", "rope_scaling"):
        if isinstance(rope := keys.get(name), dict):
            rest = {key: value for key, value in rope.items() if key != "rope_theta"}
            plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
            if all(value == plain.get(key) for key, value in rest.items()):
                keys |= {name: None} | {key: rope[key] for key in rope.keys() - rest}
    for own, other in (_EXPERT_COUNTS, _EXPERT_COUNTS[::-1]):
        if own in family.defaults and other in keys:
            count = keys.pop(other)
            if keys.setdefault(own, count) != count:
                raise UserError(f"{_shown(own, keys[own])} and {_shown(other, count)} disagree.")
    return keys


def _require_consistent(family: Family, shape: Shape) -> None:
    width, heads = shape.hidden_size, shape.num_attention_heads
    if shape.hidden_act not in ACTIVATIONS:
        hint = f"These are: {', '.join(ACTIVATIONS)}."
        raise UserError(f"{_shown('hidden_act', shape.hidden_act)} is not implemented. {hint}")
    if heads % (shape.num_key_value_heads or heads):
        groups = shape.num_key_value_heads
        raise UserError(
            f"num_key_value_heads={groups} does not divide num_attention_heads={heads}."
        )
    if width % heads and (family in (LLAMA, OLMOE) or not shape.head_dim):
        raise UserError(f"num_attention_heads={heads} does not divide hidden_size={width}.")
    if family is OLMOE and shape.head_dim not in (None, width // heads):
        raise UserError(f"head_dim={shape.head_dim} must be hidden_size / num_attention_heads.")
    if "moe" in shape.feed_forwards() and shape.num_experts_per_tok > shape.num_experts:
        raise UserError(
            f"num_experts_per_tok={shape.num_experts_per_tok} is above the number of experts, "
            f"{shape.num_experts}."
        )


def _shown(key: str, value: Any) -> str:
    text = json.dumps(value)
    return f"{key}={text if len(text) <= 120 else text[:117] + '...'}"
