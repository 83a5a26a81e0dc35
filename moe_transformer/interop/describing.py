"""Finds the config.json of a model: one that, if imported, gives the settings that it has."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from moe_transformer.core.config import Experiment, Section, flatten, section_name
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.interop.families.usual import FULL
from moe_transformer.interop.family import Family
from moe_transformer.interop.hf_config import GLOBAL_SETTINGS, LAYER_TYPES, SETTINGS, experiment
from moe_transformer.interop.layouts import nested_keys
from moe_transformer.interop.rope_scaling import nearest_rope_scaling, rounded
from moe_transformer.interop.settings import decides_outputs, layer_text, shown
from moe_transformer.interop.shape import ACTIVATIONS, read_shape
from moe_transformer.layers.attention import rope
from moe_transformer.layers.attention.full import Global
from moe_transformer.models.layer_kinds import layer_kinds
from moe_transformer.models.layer_string import parse

_FIRST_CHOICES = "llama", "mixtral", "olmoe", "qwen3_moe", "qwen3_next"
_GLOBAL = "global "
"""Starts the name of a setting in which a model's global layers may differ from its local ones."""
_APART = {*GLOBAL_SETTINGS.values(), "attention.value_size"}
REFUSAL = "no Hugging Face family can express this model:"


def describe(
    config: Experiment,
    known: Mapping[str, Any],
    trained_ks: Sequence[float],
    unfit: Collection[str] = (),
) -> tuple[Family, dict[str, Any]]:
    """Returns the first family that can express the model and is not `unfit`, and its keys.

    `known` has the fields that no setting gives, and `trained_ks` what each router stored.
    """
    ours, layers = _settings(config)
    note = ""
    if ours.get("top_k.normalize") and min(trained_ks, default=2) <= 1:
        if max(trained_ks) > 1:
            raise UserError(f"{REFUSAL} only some of its layers were trained at moe.k=1.")
        ours["top_k.normalize"] = False
        note = "\nA router that was trained at moe.k=1 does not normalise its gates."
    fields = {"intermediate_size": config.ffn.hidden_size, **_fields(ours, layers), **known}
    faults = {}
    for family in _candidates(known.get("model_type"), is_sparse="moe" in layers):
        if family.model_type in unfit:
            continue
        keys = _keys(family, fields | {k: ours[s] for k, s in family.keys.items() if s in ours})
        try:
            theirs, _ = _settings(experiment(*read_shape(keys)))
        except UserError as error:
            faults[family.model_type] = [str(error).rstrip(".")]
            continue
        faults[family.model_type] = [
            f"{key} is {shown(ours[key])}, not {shown(theirs[key])}"
            for key in sorted(ours.keys() & theirs.keys())
            if not _is_same(ours[key], theirs[key]) and decides_outputs(key.removeprefix(_GLOBAL))
        ]
        if not faults[family.model_type]:
            return family, keys
    nearest_first = sorted(faults.items(), key=lambda item: len(item[1]))
    listed = "".join(f"\n  {name}: {'; '.join(found)}" for name, found in nearest_first)
    raise UserError(REFUSAL + listed + note)


def _candidates(imported: str | None, *, is_sparse: bool) -> list[Family]:
    families = {name: register.family[name]() for name in register.family}
    alike = [n for n, f in families.items() if ("num_experts_per_tok" in f.defaults) == is_sparse]
    names = dict.fromkeys([imported or "", *_FIRST_CHOICES, *alike, *families])
    return [families[name] for name in names if name in families]


def _keys(family: Family, fields: Mapping[str, Any]) -> dict[str, Any]:
    spelled = {**fields, **{key: fields[f] for f, key in family.spellings.items() if f in fields}}
    if family.defaults.get("rope_scaling") and not spelled["rope_scaling"]:
        spelled["rope_scaling"] = {"rope_type": "default"}
    keys = {key: spelled[key] for key in family.defaults if key in spelled}
    # transformers implies the fixed keys, but vLLM has other defaults for them.
    names = {"architectures": [family.architecture], "model_type": family.model_type}
    return nested_keys({**names, **family.fixed, **keys})


def _is_same(a: Any, b: Any) -> bool:
    return a == b or (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b))


def _settings(config: Experiment) -> tuple[dict[str, Any], list[str]]:
    """Those that the model reads, in one spelling of each meaning, and the names of its blocks."""
    blocks = parse(config.model.layers)
    values = flatten({name: getattr(config, name).model_dump() for name in ("model", "norm")})
    layers = ["+".join(spec.name for spec in specs) for specs in blocks]
    for kind, own in layer_kinds(config, blocks):
        is_apart = kind is Global and "local" in layers
        for setting, value in _layer_settings(own, kind.sections_used(own)).items():
            key = _GLOBAL + setting if is_apart and setting in _APART else setting
            if values.setdefault(key, value) != value and decides_outputs(setting):
                raise UserError(
                    f"{REFUSAL} {key} is "
                    f"{shown(values[key])} in one layer, and {shown(value)} in another."
                )
    values |= {
        key: values[key].replace("d", "") for key in ("model.preprocess", "model.postprocess")
    }
    return values | {"model.layers": layer_text(layers)}, layers


def _layer_settings(config: Experiment, sections: Sequence[type[Section]]) -> dict[str, Any]:
    config = config.override({"moe": config.moe.fine_grained()})
    values = flatten({section_name(s): config[s].model_dump() for s in sections})
    if "attention.num_heads" in values:
        spelled = _attention(config, is_latent="mla.kv_rank" in values)
        values |= flatten({"attention": spelled})
    for name in ("gated_delta", "kda"):
        if f"{name}.kernel" in values:
            values |= flatten({name: getattr(config, name).spelled_out(config.model.hidden_size)})
    if "moe.router" in values:
        router = register.router[config.moe.router]
        values = {f"moe.losses.{name}": weight for name, weight in router.losses.items()} | values
        values["moe.shared_gate"] &= config.moe.shared_size > 0
    return values


def _attention(config: Experiment, *, is_latent: bool) -> dict[str, Any]:
    """With no default left open, and one value for what has no effect."""
    own = config.attention
    key_size = own.key_size or config.model.hidden_size // own.num_heads
    is_ramped = own.rotary_scaling in ("yarn", "llama3")
    values = {
        "num_kv_heads": own.num_kv_heads or own.num_heads,
        "key_size": key_size,
        "value_size": own.value_size or key_size,
        "scale": own.scale or (key_size + is_latent * config.mla.rotary_size) ** -0.5,
        "qk_norm_scope": own.qk_norm_scope if own.qk_norm and not is_latent else "head",
        "rotary_gain": float(rope.gain(own)),
        "rotary_length": own.rotary_length * is_ramped,
        "rotary_slow_turns": own.rotary_slow_turns * is_ramped,
        "rotary_fast_turns": rope.fast_turns(own) * is_ramped,
        "rotary_truncate": own.rotary_truncate or own.rotary_scaling != "yarn",
    }
    if not own.rotary:
        values |= {"rotary_base": 1e4, "rotary_interleaved": False}
    unused = {"num_kv_heads": own.num_heads, "qk_norm": False, "rotary_share": 1.0}
    return values | unused if is_latent else values


def _fields(ours: dict[str, Any], layers: list[str]) -> dict[str, Any]:
    """The nearest `Shape`. Whether it is the same model is for the caller to find."""
    fields = {field: ours[setting] for field, setting in SETTINGS.items() if setting in ours}
    activation = ours.get("moe.activation", ours.get("ffn.activation", "silu"))
    fields |= {
        field: ours.get(_GLOBAL + setting, ours.get(setting))
        for field, setting in GLOBAL_SETTINGS.items()
    }
    layers = [name for name in layers if name != "rescale"]
    seconds, share = layers[1::2], ours.get("attention.rotary_share", 1.0)
    latent_size = ours["attention.key_size"] + ours["mla.rotary_size"] if "mla" in layers else None
    fields |= {
        "num_hidden_layers": max(len(layers) // 2, 1),
        "num_nextn_predict_layers": 0,
        "hidden_act": next((k for k, v in ACTIVATIONS.items() if v == activation), activation),
        "logits_scaling": rounded(1 / ours["model.logit_multiplier"]),
        "attention_bias": bool(ours.get("attention.bias")),
        "qk_nope_head_dim": ours.get("attention.key_size", 1),
        "rope_scaling": nearest_rope_scaling(ours, latent_size),
        "use_sliding_window": "sliding_window" in fields,
        "sliding_window": fields.get("sliding_window"),
        "layer_types": [LAYER_TYPES.get(n, FULL) for n in layers[: max(len(layers) - 1, 1) : 2]],
        "partial_rotary_factor": share,
        "rotary_dim": int(share * ours.get("attention.key_size", 1)) or None,
        "enable_moe_block": "moe" in layers,
        "mlp_layer_types": ["sparse" if name == "moe" else "dense" for name in seconds],
        "decoder_sparse_step": 1,
        "mlp_only_layers": [i for i, name in enumerate(seconds) if name != "moe"],
        "first_k_dense_replace": [*seconds, "moe"].index("moe"),
    }
    return fields | _expert_fields(ours, layers.count("moe")) if "moe" in layers else fields


def _expert_fields(ours: dict[str, Any], count: int) -> dict[str, Any]:
    router, size, shared = ours["moe.router"], ours["moe.hidden_sizes"][0], ours["moe.shared_size"]
    groups = ours.get(f"{router}.num_groups", 1)
    return {
        "router_aux_loss_coef": rounded(ours.get("moe.losses.balance", 0) * count / ours["moe.k"]),
        "moe_intermediate_size": size,
        "shared_expert_intermediate_size": shared,
        "n_shared_experts": shared // size,
        "routed_scaling_factor": ours.get(f"{router}.scale", 1.0),
        "topk_method": "group_limited_greedy" if groups > 1 else "greedy",
        "n_group": groups,
        "topk_group": ours.get(f"{router}.groups_per_token", 1),
    }
