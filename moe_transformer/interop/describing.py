"""Finds the config.json of a model: one that, if imported, gives the settings that it has."""

from collections.abc import Mapping, Sequence
from typing import Any

from moe_transformer.config import Experiment, Section, flatten, section_name
from moe_transformer.errors import UserError
from moe_transformer.interop.families import FAMILIES, Family
from moe_transformer.interop.hf_config import ACTIVATIONS, SETTINGS, experiment, read_shape
from moe_transformer.interop.settings import decides_outputs, layer_text, shown
from moe_transformer.models.layer_string import parse
from moe_transformer.models.stack import layer_kinds
from moe_transformer.registry import register

REFUSAL = "no Hugging Face family can express this model:"


def describe(
    config: Experiment, known: Mapping[str, Any], trained_ks: Sequence[float]
) -> tuple[Family, dict[str, Any]]:
    """`known` has the fields that no setting gives, and `trained_ks` what each router stored."""
    ours, layers = _settings(config)
    note = ""
    if ours.get("top_k.normalize") and min(trained_ks, default=2) <= 1:
        if max(trained_ks) > 1:
            raise UserError(f"{REFUSAL} only some of its layers were trained at moe.k=1.")
        ours["top_k.normalize"] = False
        note = "\nA router that was trained at moe.k=1 does not normalise its gates."
    fields = {"intermediate_size": config.ffn.hidden_size, **_fields(ours, layers), **known}
    faults = {}
    for family in FAMILIES.values():
        spelled = fields | {key: fields[f] for f, key in family.spellings.items() if f in fields}
        keys = {key: spelled[key] for key in family.defaults if key in spelled}
        keys = {"architectures": [family.architecture], "model_type": family.model_type, **keys}
        try:
            theirs, _ = _settings(experiment(*read_shape(keys)))
        except UserError as error:
            faults[family.model_type] = [str(error).rstrip(".")]
            continue
        faults[family.model_type] = [
            f"{key} is {shown(ours[key])}, not {shown(theirs[key])}"
            for key in sorted(ours.keys() & theirs.keys())
            if ours[key] != theirs[key] and decides_outputs(key)
        ]
        if not faults[family.model_type]:
            return family, keys
    raise UserError(
        REFUSAL
        + "".join(f"\n  {name}: {'; '.join(found)}" for name, found in faults.items())
        + note
    )


def _settings(config: Experiment) -> tuple[dict[str, Any], list[str]]:
    """Those that the model reads, in one spelling of each meaning, and the names of its blocks."""
    blocks = parse(config.model.layers)
    values = flatten({name: getattr(config, name).model_dump() for name in ("model", "norm")})
    for kind, own in layer_kinds(config, blocks):
        for key, value in _layer_settings(own, kind.sections_used(own)).items():
            if values.setdefault(key, value) != value and decides_outputs(key):
                raise UserError(
                    f"{REFUSAL} {key} is "
                    f"{shown(values[key])} in one layer, and {shown(value)} in another."
                )
    layers = ["+".join(spec.name for spec in specs) for specs in blocks]
    values |= {
        key: values[key].replace("d", "") for key in ("model.preprocess", "model.postprocess")
    }
    return values | {"model.layers": layer_text(layers)}, layers


def _layer_settings(config: Experiment, sections: Sequence[type[Section]]) -> dict[str, Any]:
    config = config.override({"moe": config.moe.fine_grained()})
    values = flatten({section_name(s): config[s].model_dump() for s in sections})
    if "attention.num_heads" in values:
        attention = config.attention
        key_size = attention.key_size or config.model.hidden_size // attention.num_heads
        values |= {
            "attention.num_kv_heads": attention.num_kv_heads or attention.num_heads,
            "attention.key_size": key_size,
            "attention.value_size": attention.value_size or key_size,
            "attention.qk_norm_scope": attention.qk_norm_scope if attention.qk_norm else "head",
        }
    if "moe.router" in values:
        router = register.router[config.moe.router]
        values = {f"moe.losses.{name}": weight for name, weight in router.losses.items()} | values
    return values


def _fields(ours: Mapping[str, Any], layers: list[str]) -> dict[str, Any]:
    """The nearest `Shape`. Whether it is the same model is for the caller to find."""
    fields = {field: ours[setting] for field, setting in SETTINGS.items() if setting in ours}
    activation = ours.get("moe.activation", ours.get("ffn.activation", "silu"))
    fields |= {
        "num_hidden_layers": max(len(layers) // 2, 1),
        "hidden_act": next((k for k, v in ACTIVATIONS.items() if v == activation), activation),
        "use_sliding_window": "sliding_window" in fields,
        "sliding_window": fields.get("sliding_window"),
        "decoder_sparse_step": 1,
        "mlp_only_layers": [i for i, name in enumerate(layers[1::2]) if name != "moe"],
    }
    if "moe" in layers:
        coefficient = ours.get("moe.losses.balance", 0) * layers.count("moe") / ours["moe.k"]
        fields["router_aux_loss_coef"] = float(f"{coefficient:.12g}")
    if "moe_intermediate_size" in fields:
        fields["moe_intermediate_size"] = fields["moe_intermediate_size"][0]
    return fields
