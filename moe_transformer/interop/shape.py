"""A Hugging Face config.json, as one typed record for all families."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from moe_transformer.core.config import Count, Rate
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.interop.families.usual import FULL, LINEAR, SLIDING
from moe_transformer.interop.family import Family
from moe_transformer.interop.layouts import flat_keys, shown
from moe_transformer.interop.quantization import is_implemented
from moe_transformer.interop.rope_scaling import RopeScaling

ACTIVATIONS = {
    "silu": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "swish": "silu",
}
# Features that a family may lack, each with the value that switches it off.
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
    *("unsloth_fixed", "unsloth_version", "model_name"),
}


class Shape(pydantic.BaseModel, strict=True, frozen=True, allow_inf_nan=False, extra="allow"):
    """Under Qwen's and DeepSeek's names. A default is what a family without that key does."""

    vocab_size: Count
    hidden_size: Count
    num_hidden_layers: Annotated[int, pydantic.Field(ge=1, le=1000)]
    intermediate_size: Count
    hidden_act: str
    rms_norm_eps: PositiveFloat
    tie_word_embeddings: bool
    max_position_embeddings: Count
    pad_token_id: int | None
    bos_token_id: int | None
    eos_token_id: int | list[int] | None
    num_nextn_predict_layers: NonNegativeInt = 0
    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    num_attention_heads: Count
    num_key_value_heads: Count | None
    head_dim: Count | None = None
    attention_dropout: Rate
    attention_multiplier: PositiveFloat | None = None
    attention_bias: bool = False
    biased: Literal["qkv", "all"] = "all"
    use_qk_norm: bool = False
    rope_theta: PositiveFloat
    rope_scaling: RopeScaling | None = None
    rope_interleave: bool = False
    partial_rotary_factor: Annotated[float, pydantic.Field(gt=0, le=1)] = 1.0
    rotary_dim: Count | None = None
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = None
    layer_types: list[str] | None = None
    max_window_layers: NonNegativeInt = 0
    full_attention_interval: Count = 1
    last_is_full: bool = False
    global_head_dim: Count | None = None
    num_global_key_value_heads: Count | None = None
    attention_k_eq_v: bool = False
    global_rope_theta: PositiveFloat | None = None
    global_rope_proportion: Annotated[float, pydantic.Field(gt=0, le=1)] = 1.0
    index_topk: NonNegativeInt = 0
    kv_lora_rank: Count | None = None
    q_lora_rank: Count | None = None
    qk_nope_head_dim: Count = 1
    qk_rope_head_dim: Count = 1
    v_head_dim: Count | None = None

    num_experts: Annotated[int, pydantic.Field(ge=0, le=2**16)] = 0
    num_experts_per_tok: Count = 1
    moe_intermediate_size: Count = 1
    n_shared_experts: NonNegativeInt | None = None
    shared_expert_intermediate_size: NonNegativeInt | None = None
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    norm_topk_prob: bool = False
    routed_scaling_factor: PositiveFloat = 1.0
    topk_method: Literal["greedy", "group_limited_greedy"] = "group_limited_greedy"
    n_group: Count | None = None
    topk_group: Count | None = None
    router_aux_loss_coef: NonNegativeFloat | None = None
    first_k_dense_replace: NonNegativeInt = 0
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    enable_moe_block: bool = True

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_unused_experts(cls, values: dict[str, Any]) -> dict[str, Any]:
        unused = "num_experts", "num_experts_per_tok", "moe_intermediate_size"
        is_dense = values.get("enable_moe_block") is False
        return {key: value for key, value in values.items() if not (is_dense and key in unused)}

    @property
    def rotary_share(self) -> float:
        if self.rotary_dim and self.head_dim and self.partial_rotary_factor == 1:
            return self.rotary_dim / self.head_dim
        return self.partial_rotary_factor

    def block_types(self, family: Family) -> list[str]:
        slides = self.use_sliding_window and self.sliding_window is not None
        usual = [family.layer_type(self, index) for index in range(self.num_hidden_layers)]
        types = self.layer_types or [t if slides or t != SLIDING else FULL for t in usual]
        return [*types[:-1], FULL] if self.last_is_full else types

    def feed_forwards(self) -> list[str]:
        """Our name for each block's second layer."""
        if self.mlp_layer_types and self.num_experts:
            return ["moe" if kind == "sparse" else "ffn" for kind in self.mlp_layer_types]
        dense = {*(self.mlp_only_layers or ()), *range(min(self.first_k_dense_replace, 1000))}
        step = self.decoder_sparse_step
        return [
            "moe" if self.num_experts and i not in dense and (i + 1) % step == 0 else "ffn"
            for i in range(self.num_hidden_layers)
        ]


def read_shape(given: Mapping[str, Any]) -> tuple[Family, Shape]:
    """Every key is used, or known to change nothing, or refused."""
    model_type = given.get("model_type")
    if not isinstance(model_type, str) or model_type not in register.family:
        raise UserError(
            f"{shown('model_type', model_type)} is not implemented. "
            f"These are: {', '.join(register.family)}. Your own need --user-dir."
        )
    family: Family = register.family[model_type]()
    keys = flat_keys(family, given)
    values = {**family.defaults, **family.implied}
    values |= {key: keys.pop(key) for key in family.defaults if key in keys}
    values |= {field: values[key] for field, key in family.spellings.items()}
    try:
        shape = Shape(**values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        field, *within = map(str, first["loc"])
        key, cause = family.spellings.get(field, field), first["msg"].removeprefix("Input ")
        if field == "rope_scaling":
            key = field if given.get(field) else "rope_parameters"
            cause = f"is not implemented ({' '.join([*within, cause])})"
        raise UserError(f"{shown(key, given.get(key, values.get(key)))} {cause}.") from None

    accepted = {**_OFF, **family.fixed, "architectures": [family.architecture]}
    accepted["layer_types"] = shape.block_types(family)
    accepted |= {key: [own] * shape.num_hidden_layers for key, own in family.fixed_by_layer.items()}
    if is_implemented(keys.get("quantization_config")):
        del keys["quantization_config"]
    if refused := [
        shown(key, value)
        for key, value in keys.items()
        if value not in (None, accepted.get(key))
        and key not in {*_NOTES, *family.ignored}
        and key[:1] != "_"
    ]:
        raise UserError(
            f"{', '.join(refused)} {'are' if refused[1:] else 'is'} not implemented for "
            f"{model_type}. A family of your own can give a key its meaning: see "
            "docs/hugging_face.md."
        )
    _require_consistent(family, shape)
    return family, shape


def _require_consistent(family: Family, shape: Shape) -> None:
    width, heads, groups = shape.hidden_size, shape.num_attention_heads, shape.num_key_value_heads
    if shape.hidden_act not in ACTIVATIONS:
        hint = f"These are: {', '.join(ACTIVATIONS)}."
        raise UserError(f"{shown('hidden_act', shape.hidden_act)} is not implemented. {hint}")
    if heads % (groups or heads) or (shape.kv_lora_rank and groups not in (None, heads)):
        raise UserError(f"num_key_value_heads={groups} does not fit num_attention_heads={heads}.")
    must_divide = family.model_type in ("llama", "olmoe", "deepseek_v2")
    if width % heads and (must_divide or not (shape.head_dim or shape.kv_lora_rank)):
        raise UserError(f"num_attention_heads={heads} does not divide hidden_size={width}.")
    if family.model_type == "olmoe" and shape.head_dim not in (None, width // heads):
        raise UserError(f"head_dim={shape.head_dim} must be hidden_size / num_attention_heads.")
    if "moe" in shape.feed_forwards() and shape.num_experts_per_tok > shape.num_experts:
        raise UserError(
            f"num_experts_per_tok={shape.num_experts_per_tok} is above the number of experts, "
            f"{shape.num_experts}."
        )
    if shape.scoring_func == "sigmoid" and 0 < shape.num_experts < 2 * (shape.n_group or 1):
        raise UserError(f"n_group={shape.n_group} leaves fewer than 2 experts in a group.")
    if "index_topk" in family.keys and not (shape.index_topk and shape.q_lora_rank):
        raise UserError("sparse attention needs an index_topk and a q_lora_rank.")
    if len(shape.feed_forwards()) != shape.num_hidden_layers:
        wanted = f"{shape.num_hidden_layers} entries"
        raise UserError(f"{shown('mlp_layer_types', shape.mlp_layer_types)} must have {wanted}.")
    known = {FULL, *[SLIDING] * bool(shape.use_sliding_window and shape.sliding_window)}
    known |= {LINEAR} if "linear_conv_kernel_dim" in family.keys else set()
    types = shape.block_types(family)
    if len(types) != shape.num_hidden_layers or set(types) - known:
        wanted = f"{shape.num_hidden_layers} entries, each {' or '.join(sorted(known))}"
        raise UserError(f"{shown('layer_types', types)} must have {wanted}.")
