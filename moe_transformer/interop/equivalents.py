"""Changes that leave a model's outputs as they are, and bring it nearer to some family."""

import functools

import numpy as np

from moe_transformer.core.config import Experiment
from moe_transformer.models.layer_kinds import layer_kinds
from moe_transformer.models.layer_string import parse
from moe_transformer.runs.deferred import Deferred

Weights = dict[str, Deferred]


def exportable(config: Experiment, weights: Weights) -> Experiment:
    """It changes `weights` in place."""
    for change in (
        _sigmoid_for_quantile,
        _plain_embeddings,
        _gated_shared_expert,
        _whole_shared_experts,
    ):
        config = change(config, weights)
    return config


def _sigmoid_for_quantile(config: Experiment, weights: Weights) -> Experiment:
    """The two differ only in how their biases are learned."""
    if config.moe.router != "quantile":
        return config
    scales = {"sigmoid.scale": config.top_k.scale, "top_k.scale": 1}
    return config.override({"moe.router": "sigmoid", **scales})


def _plain_embeddings(config: Experiment, weights: Weights) -> Experiment:
    """The root of the width goes into a table of the inputs' own."""
    if not config.model.scale_embeddings or "symbols/embedding" not in weights:
        return config
    table, scale = weights["symbols/embedding"], np.float32(config.model.hidden_size**0.5)
    weights.setdefault("symbols/unembedding", table)
    weights["symbols/embedding"] = table.map(lambda a: np.multiply(a, scale, a), np.float32)
    return config.override({"model.scale_embeddings": False, "model.tie_embeddings": False})


def _gated_shared_expert(config: Experiment, weights: Weights) -> Experiment:
    """Only DeepSeek-V2 has an ungated one under a softmax. A gate of 1/2 is made up for."""
    moe = config.moe
    if (
        moe.router != "top_k"
        or moe.shared_gate
        or not _is_shared_by_all(config)
        or _has_mla(config)
    ):
        return config
    for path in [path for path in weights if path.endswith("/shared/w_out")]:
        weights[path] = weights[path].map(lambda a: 2 * a, np.float32)
        gate_Dx1 = np.zeros((config.model.hidden_size, 1), np.float32)
        weights[path.replace("shared/w_out", "w_shared_gate")] = Deferred.of(gate_Dx1)
    return config.override({"moe.shared_gate": True})


def _whole_shared_experts(config: Experiment, weights: Weights) -> Experiment:
    """An ungated one is counted in routed experts. Units of zeros make up the number."""
    spare = -config.moe.shared_size % config.moe.fine_grained()["hidden_sizes"][0]
    if not spare or config.moe.shared_gate or not _is_shared_by_all(config):
        return config
    for path, own in [item for item in weights.items() if "/shared/w_" in item[0]]:
        more = np.array([spare, 0] if path.endswith("w_out") else [0, spare])
        pad = functools.partial(np.pad, pad_width=[(0, n) for n in more])
        weights[path] = own.map(pad, own.dtype, *(own.shape + more).tolist())
    return config.override({"moe.shared_size": config.moe.shared_size + spare})


def _is_shared_by_all(config: Experiment) -> bool:
    """Whether there is a shared expert, and no layer's brackets say otherwise."""
    named = {"shared_size", "shared_gate", "router", "hidden_sizes", "granularity"}
    kinds = layer_kinds(config, parse(config.model.layers))
    usual = config.moe.model_dump(include=named)
    return bool(usual["shared_size"]) and all(
        c.moe.model_dump(include=named) == usual for _, c in kinds
    )


def _has_mla(config: Experiment) -> bool:
    return any(spec.name == "mla" for specs in parse(config.model.layers) for spec in specs)
