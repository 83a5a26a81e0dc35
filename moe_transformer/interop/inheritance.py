"""The weights of an upcycled model, from those of its dense model."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from moe_transformer.config import Experiment
from moe_transformer.context import fold_name
from moe_transformer.errors import UserError
from moe_transformer.interop.weights import Weights, keep_normalising
from moe_transformer.models import Model, build_model
from moe_transformer.models.stack import Stack
from moe_transformer.parameters import arrays, placeholders


def renamed(sparse: Model, dense: Model) -> dict[str, str]:
    """For each layer or norm whose path differs, its path in the dense model."""

    def pairs(new: Stack, old: Stack, prefix: str) -> Iterator[tuple[str, str]]:
        for names, old_names in zip(new.blocks, old.blocks, strict=True):
            norms = [(names[0] + side, old_names[0] + side) for side in ("_pre", "_post")]
            for name, old_name in [*zip(names, old_names, strict=True), *norms]:
                if name != old_name:
                    yield f"{prefix}/{name}", f"{prefix}/{old_name}"
                elif inner := getattr(getattr(new, name), "inner", None):
                    yield from pairs(inner, getattr(old, name).inner, f"{prefix}/{name}/inner")

    stacks = {name: stack for name, stack in vars(sparse).items() if isinstance(stack, Stack)}
    return dict(pair for n, stack in stacks.items() for pair in pairs(stack, getattr(dense, n), n))


def inherit(
    sparse: Model, config: Experiment, vocab_size: int, stored: Weights, sources: Mapping[str, str]
) -> Weights:
    """What the dense model has is copied. The rest is new, and adds nothing: its `w_out` is 0."""
    layout, found = placeholders(sparse), {}
    for path in layout:
        module = next((module for module in sources if path.startswith(f"{module}/")), "")
        if (source := sources.get(module, "") + path.removeprefix(module)) in stored:
            found[path] = stored[source]
    whole = [path for path, array in found.items() if array.shape[-2:] == layout[path].shape[-2:]]
    weights = {path: np.broadcast_to(found.pop(path), layout[path].shape) for path in whole}

    @jax.jit  # So that only these are computed.
    def initial(key: jax.Array) -> dict[str, jax.Array]:
        values = arrays(build_model(config, vocab_size, key, sparse.tasks))
        return {path: value for path, value in values.items() if path not in weights}

    new = {
        path: np.zeros_like(layout[path]) if path.endswith("w_out") else np.array(value)
        for path, value in initial(fold_name(jax.random.key(config.train.seed), "init")).items()
    }
    keep_normalising(new)
    weights |= new
    for layer in {path.rpartition("/")[0] for path in found}:
        _share_out(layer, module_at(sparse, layer).config, found, weights)
    return {path: np.asarray(weights[path], array.dtype) for path, array in layout.items()}


def _share_out(layer: str, moe: Any, dense: Weights, weights: Weights) -> None:
    """Deals the dense layer's hidden units to groups of experts of another width.

    The router scores a group's experts alike, so it chooses whole groups, and each of them gets an
    equal part of the group's gate. A wider expert is a group of one, with units to spare.
    """
    if len(moe.hidden_sizes) > 1 or moe.expert != "ffn":
        return  # Other experts cannot be filled, which the comparison of outputs then shows.
    size, dense_size = moe.hidden_sizes[0], dense[f"{layer}/w_in"].shape[1]
    group = math.ceil(dense_size / size)
    if moe.num_experts % group or moe.k % group:
        raise UserError(
            f"it takes {group} experts of moe.hidden_sizes={size} to hold the {dense_size} hidden "
            f"units of a dense layer, so moe.num_experts={moe.num_experts} and moe.k={moe.k} must "
            f"be multiples of {group}."
        )
    for name in ("w_in", "w_gate", "w_out"):
        if (path := f"{layer}/{name}") in dense:
            is_out = name == "w_out"
            dense_DxF = group * dense[path].T if is_out else dense[path]
            experts_ExDxF = weights[path].swapaxes(1, 2) if is_out else weights[path]
            for member in range(group):
                units_DxF = dense_DxF[:, member * size :][:, :size]
                experts_ExDxF[member::group, :, : units_DxF.shape[1]] = units_DxF
    if (path := f"{layer}/router/w_logits") in weights:
        weights[path] = weights[path][:, np.arange(moe.num_experts) // group]


def module_at(model: Model, path: str) -> Any:
    module = model
    for name in path.split("/"):
        module = getattr(module, name)
    return module
