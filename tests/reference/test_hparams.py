"""The classic sets against the originals' resolved values."""

import json

import pytest

from moe_transformer import hparams, register
from moe_transformer.models import abstract_model, model_size
from moe_transformer.models.layer_kinds import layer_kinds
from moe_transformer.models.layer_string import parse
from tests.reference.vectors import FOLDER

SETS = json.loads((FOLDER / "hparams.json").read_text())["sets"]
FIELDS = {
    "model.hidden_size": "hidden_size",
    "model.dropout": "layer_prepostprocess_dropout",
    "model.postprocess": "layer_postprocess_sequence",
    "model.tie_embeddings": "shared_embedding_and_softmax_weights",
    "norm.kind": "norm_type",
    "norm.epsilon": "norm_epsilon",
    "moe.num_experts": "moe_num_experts",
    "moe.k": "moe_k",
    "train.schedule": "learning_rate_decay_scheme",
    "train.learning_rate": "learning_rate",
    "train.warmup_steps": "learning_rate_warmup_steps",
    "train.beta1": "optimizer_adam_beta1",
    "train.beta2": "optimizer_adam_beta2",
    "train.epsilon": "optimizer_adam_epsilon",
    "train.weight_decay": "weight_decay",
    "train.clip_norm": "clip_grad_norm",
    "train.label_smoothing": "label_smoothing",
}
KINDS = {
    "global": ("a", "h", "att", "multihead", "att_memory_efficient", "memory_efficient"),
    "local": ("locm", "att_local", "local_1d", "moe_local1d"),
    "expert_attention": ("e", "local_experts", "att_local_expert"),
    "pseudolocal": ("att_pseudolocal",),
    "grouped": ("att_grouped",),
    "lsh": ("att_lsh",),
    "compressed": ("redm",),
    "ffn": ("fc",),
    "sepconv_ffn": ("sep", "sepm"),
}
OURS = {theirs: ours for ours, names in KINDS.items() for theirs in names}


def original(name):
    return original(SETS[name]["base"]) | SETS[name]["values"] if name else {}


every_set = pytest.mark.parametrize("name", [name for name in SETS if "@" not in name])


def setting(config, key):
    section, field = key.split(".")
    return getattr(getattr(config, section), field)


def first(values, *fields):
    """The bodies have different names for one field."""
    return next((values[field] for field in fields if field in values), None)


def layers_of(attention, ffn, moe_layers):
    chosen = moe_layers.split(",")
    return [n for i, a in enumerate(attention) for n in (*a, "moe" if str(i) in chosen else ffn)]


def architecture(name, v):
    """The original's body, encoder and decoder. The layers keep its names for them."""
    depth = v["num_hidden_layers"]
    if name.startswith("aligned"):
        return "aligned", [], v["layers"].strip(",").split(",")
    if name.startswith("attention_lm"):
        kinds = v["attention_layers"] or [v["attention_type"]] * depth
        attention = [
            ["local" if v["attention_local"] and OURS[k] == "global" else k] for k in kinds
        ]
        ffn = "sep" if v["use_sepconv"] else "fc"
        return "attention_lm_moe", [], ["timing", *layers_of(attention, ffn, v["moe_layers"])]
    if name.startswith("multimodel"):
        decoder = layers_of([["a", "cross"]] * depth, "fc", v["moe_layers"])
        return "multimodel", ["timing_nd", *["conv_block+moe"] * depth], ["timing", *decoder]
    if name.startswith("image"):
        experts = v.get("moe_layers_decoder", "")
        attention = [[v["dec_attention_type"]]] * (depth if experts else v["num_decoder_layers"])
        return "image_transformer", [], ["timing_nd", *layers_of(attention, "fc", experts)]

    def stack(text, *between):
        layers = ([*layer.split("-"), v["default_ff"]] for layer in text.split("/"))
        return ["timing", *(n for a, ffn, *_ in layers for n in (a, *between, ffn))]

    texts = (v["layer_types"] or "/".join([v["default_att"]] * depth)).split("#")
    if not texts[0] or v["prepend_mode"] != "none":
        return "attention_lm_moe", [], stack(texts[-1])
    return "transformer_moe", stack(texts[0]), stack(texts[-1], "cross")


def layer_settings(kind, v, length, in_encoder):
    """What the original's values say of the settings that a layer reads."""
    hidden = int(first(v, "filter_size", "ffn_hidden_sizes"))
    dropout = first(v, "relu_dropout", "dropout")
    heads = {"num_heads": v["num_heads"], "dropout": v["attention_dropout"], "rotary": False}

    def routed(weight):
        return {"router": "noisy_top_k", "losses": {"importance": weight, "load": weight}}

    def attending(**sections):
        return {"attention": heads | {"key_size": None, "value_size": None}} | sections

    match kind:
        case "ffn" | "sepconv_ffn":
            relu = {"activation": "relu", "gated": False} if kind == "ffn" else {}
            return {kind: {"hidden_size": hidden, "dropout": dropout, **relu}}
        case "moe":
            sizes = (hidden if in_encoder else int(v["moe_hidden_sizes"]),)
            experts = {"hidden_sizes": sizes, "activation": "relu", "gated": False}
            return {kind: experts | routed(v["moe_loss_coef"])}
        case "conv":
            return {kind: {"kernel": v["kernel_height"], "dilation": 1}}
        case "conv_block":
            kernels = {"small_kernel": v["kernel_height"], "large_kernel": v["large_kernel_size"]}
            return {kind: {"filter_size": hidden, "dropout": dropout, **kernels}}
        case "global" | "cross":
            return attending()
        case "local":
            names = "attention_block_length", "attention_loc_block_length", "block_length"
            window = first(v, "local_attention_window", *names)
            return attending(local={"band": "block", "window": window, "flange": None})
        case "pseudolocal":
            return attending(local={"band": "sliding", "window": v["local_attention_window"] + 1})
        case "local_2d":
            fields = "block_height", "block_width", "flange_height", "flange_width"
            sides = v["query_shape"] + v["memory_flange"]
            return attending(local_2d=dict(zip(fields, sides, strict=True)))
        case "compressed":
            form = {"factor": v["attention_red_factor"], "reduction": v["attention_red_type"]}
            return attending(compressed=form)
        case "lsh":
            room = {"query_capacity": 2 * (length // 16), "capacity": 2 * -(-length // 16)}
            return attending(lsh={"num_buckets": 16, "keep": "earliest", **room})
        case "grouped":
            groups, density = v["attention_num_groups"], v["memory_target_density"]
            share = v["multiplicative_overhead"] * length / groups
            room = {"query_capacity": int(share), "capacity": int(density * share)}
            return attending(grouped={"num_groups": groups, "density": density, **room})
        case "expert_attention":
            sizes = {"key_size": v["attention_kq_size"], "value_size": v["attention_v_size"]}
            expand = v.get("attention_exp_factor")
            return {
                "attention": heads | sizes | {"num_heads": v.get("attention_num_head", 1)},
                kind: routed(v["attention_load_balance"])
                | {"num_experts": v["attention_num_experts"], "k": v["attention_moe_k"]}
                | {"expand": expand or 1}
                | {"expanded_size": v["attention_exp_inputdim"] if expand else None},
            }
    return {}


@every_set
def test_a_classic_set_has_the_settings_of_the_original(name):
    config, v = hparams(name), original(name)
    assert {key: setting(config, key) for key in FIELDS} == {k: v[f] for k, f in FIELDS.items()}
    assert (config.model.preprocess or "none") == v["layer_preprocess_sequence"]
    assert (config.attention_lm.inputs == "aligned") == v.get("use_inputs", False)
    attention = v.get("layers", "") + v.get("attention_type", "")
    assert (config.attention.mode == "blockwise") == ("memory_efficient" in attention)
    assert config.moe.diet == v.get("diet_experts", False)
    assert (config.model.remat == "full") == v.get("memory_efficient_ffn", False)
    if name.startswith("image"):
        assert config.train.batch_size == v["batch_size"]
    else:
        length = 256 if name.startswith("multimodel") else v["max_length"] or v["batch_size"]
        assert config.train.seq_len == length
        assert config.train.batch_size == v["batch_size"] // length


@every_set
def test_a_classic_set_has_the_layers_of_the_original(name):
    config, v = hparams(name), original(name)
    body, encoder, decoder = architecture(name, v)
    assert config.model.name == body
    names = {register.layer[kind]: kind for kind in register.layer}
    for text, theirs in ((config.model.encoder_layers, encoder), (config.model.layers, decoder)):
        blocks = parse(text) if text else ()
        ours = ["+".join(spec.name for spec in block) for block in blocks]
        assert ours == [OURS.get(kind, kind) for kind in theirs]
        for kind, own in layer_kinds(config, blocks):
            expected = layer_settings(names[kind], v, config.train.seq_len, theirs is encoder)
            for section, fields in expected.items():
                values = getattr(own, section).model_dump()
                if "losses" in values:
                    values["losses"] = register.router[values["router"]].losses | values["losses"]
                assert {field: values[field] for field in fields} == fields, section


@pytest.mark.parametrize(
    ("name", "count", "margin"),
    [("attention_lm_moe_small", 312e6, 0.005), ("attention_lm_no_moe_small", 45e6, 0.03)],
)
def test_the_small_language_models_have_their_known_sizes(name, count, margin):
    size = model_size(abstract_model(hparams(name), 32768), 256)
    assert size["params_total"] == pytest.approx(count, rel=margin)
