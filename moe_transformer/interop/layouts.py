"""Where a config.json puts its keys, which differs by maker and by release of transformers.

Reading gives the one flat layout in which families list their keys. Writing nests them again.
"""

import json
from collections.abc import Mapping
from typing import Any

from moe_transformer.core.errors import UserError
from moe_transformer.interop.families.usual import FULL, LINEAR, SLIDING
from moe_transformer.interop.family import Family

Keys = dict[str, Any]
_SYNONYMS = (
    ("num_experts", "num_local_experts", "n_routed_experts"),
    ("num_nextn_predict_layers", "num_mtp_layers"),
)
_OF_THE_WHOLE = "model_type", "quantization_config", "tie_word_embeddings", "eos_token_id"
_ROPE_BY_LAYER_TYPE = {
    SLIDING: ("default", {"rope_theta": "rope_theta"}),
    FULL: (
        "proportional",
        {"rope_theta": "global_rope_theta", "partial_rotary_factor": "global_rope_proportion"},
    ),
}
"""Each one's `rope_type`, and the flat names of its keys."""
_GLOBAL_HEADS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
_LINEAR_SIZES = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}
_LINEAR_LISTS = {"full_attn_layers": FULL, "kda_layers": LINEAR}
"""They count the blocks from 1."""


def flat_keys(family: Family, given: Mapping[str, Any]) -> Keys:
    """What has no flat form stays as it is, and so is refused by its name."""
    keys = dict(given)
    if isinstance(text := keys.get("text_config"), dict):  # The other keys are the towers'.
        keys = text | {key: keys[key] for key in _OF_THE_WHOLE if keys.get(key) is not None}
        keys.pop("architectures", None)
    if "global_rope_theta" in family.defaults:
        _read_rope_by_layer_type(keys)
        _read_global_heads(keys)
    if "linear_head_dim" in family.defaults:
        _read_linear_attention(keys)
    _read_rope(keys)
    for names in _SYNONYMS:
        for own in family.defaults.keys() & names:
            for other in (keys.keys() & names) - {own}:
                if keys.setdefault(own, count := keys.pop(other)) != count:
                    raise UserError(f"{shown(own, keys[own])} and {shown(other, count)} disagree.")
    return keys


def nested_keys(flat: Mapping[str, Any]) -> Keys:
    keys = dict(flat)
    if "global_rope_theta" in keys:
        keys["rope_parameters"] = {
            kind: {"rope_type": rope_type}
            | {key: keys.pop(own, None) for key, own in names.items()}
            for kind, (rope_type, names) in _ROPE_BY_LAYER_TYPE.items()
        }
    if "linear_head_dim" in keys:
        keys["linear_attn_config"] = {key: keys[own] for key, own in _LINEAR_SIZES.items()} | {
            key: [i + 1 for i, own in enumerate(keys["layer_types"]) if own == kind]
            for key, kind in _LINEAR_LISTS.items()
        }
    return keys


def shown(key: str, value: Any) -> str:
    text = json.dumps(value)
    return f"{key}={text if len(text) <= 120 else text[:117] + '...'}"


def _read_rope(keys: Keys) -> None:
    old, new = (keys.pop(name, None) for name in ("rope_scaling", "rope_parameters"))
    if isinstance(rope := old or new, dict):
        outer = rope.keys() & {"rope_theta", "partial_rotary_factor"}
        keys |= {key: rope[key] for key in outer}
        # M-RoPE gives a token of text the same position on each of its axes.
        unread = {*outer, "type", "mrope_section", "mrope_interleaved"}
        rope = {key: value for key, value in rope.items() if key not in unread} | {
            "rope_type": rope.get("rope_type", rope.get("type", "default"))
        }
    if rope:
        keys["rope_scaling"] = rope


def _read_rope_by_layer_type(keys: Keys) -> None:
    if (given := keys.pop("rope_parameters", None)) is None:
        return
    for kind, (rope_type, names) in _ROPE_BY_LAYER_TYPE.items():
        own = given.get(kind) if isinstance(given, dict) else None
        if not isinstance(own, dict) or own.keys() - names.keys() != {"rope_type"}:
            raise UserError(f"{shown('rope_parameters', given)} is not implemented.")
        if own["rope_type"] != rope_type:
            raise UserError(f"{shown(f'rope_parameters.{kind}', own)} is not implemented.")
        usual = {"rope_theta": None, "partial_rotary_factor": 1.0}
        keys |= {flat: own.get(key, usual[key]) for key, flat in names.items()}


def _read_global_heads(keys: Keys) -> None:
    """`per_layer_config` is read if it changes the heads of just the global layers, all alike."""
    given, types = keys.get("per_layer_config"), keys.get("layer_types")
    if not (isinstance(given, dict) and isinstance(types, list)):
        return
    own: Any = next(iter(given.values()), {})
    by_number = {key.lstrip("0") or "0": value for key, value in given.items()}
    is_alike = by_number == {str(i): own for i, kind in enumerate(types) if kind == FULL}
    names = _GLOBAL_HEADS.keys() if keys.get("attention_k_eq_v") else {"head_dim"}
    if not given or (is_alike and isinstance(own, dict) and own.keys() <= names):
        keys |= {flat: own.get(key, keys.get(key)) for key, flat in _GLOBAL_HEADS.items()}
        del keys["per_layer_config"]


def _read_linear_attention(keys: Keys) -> None:
    given = keys.get("linear_attn_config")
    if not isinstance(given, dict) or given.keys() - {*_LINEAR_SIZES, *_LINEAR_LISTS}:
        return
    keys |= {flat: given[key] for key, flat in _LINEAR_SIZES.items() if key in given}
    lists: Keys = {kind: given.get(key) for key, kind in _LINEAR_LISTS.items()}
    if keys.get("layer_types") is None and all(isinstance(own, list) for own in lists.values()):
        numbers = range(1, min(sum(map(len, lists.values())), 10**4) + 1)
        keys["layer_types"] = [t for i in numbers for t, own in lists.items() if i in own]
    del keys["linear_attn_config"]
