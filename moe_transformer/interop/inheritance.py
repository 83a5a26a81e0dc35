"""The weights of an upcycled model, from those of its dense model."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from moe_transformer.core.config import Experiment
from moe_transformer.core.context import fold_name
from moe_transformer.core.errors import UserError
from moe_transformer.interop.equivalents import Weights
from moe_transformer.interop.tensors import TRAINED_K
from moe_transformer.models import Model
from moe_transformer.models.building import InitialValues
from moe_transformer.models.by_layer import placeholders
from moe_transformer.models.stack import Stack
from moe_transformer.runs.deferred import Deferred


def renamed(sparse: Model, dense: Model) -> dict[str, str]:
    """For each layer or norm whose path differs, its path in the dense model."""

    def pairs(new: Stack, old: Stack, prefix: str) -> Iterator[tuple[str, str]]:
        for names, old_names in zip(new.blocks, old.blocks, strict=True):
            norms = [
                (names[0] + side, old_names[0] + side) for side in ("_residual", "_pre", "_post")
            ]
            for name, old_name in [*zip(names, old_names, strict=True), *norms]:
                if name != old_name:
                    yield f"{prefix}/{name}", f"{prefix}/{old_name}"
                elif inner := getattr(getattr(new, name), "inner", None):
                    yield from pairs(inner, getattr(old, name).inner, f"{prefix}/{name}/inner")

    tops = (path for name in vars(sparse) for path in (name, f"{name}/inner"))
    stacks = (p for p in tops if isinstance(module_at(sparse, p, None), Stack))
    both = ((module_at(sparse, p), module_at(dense, p, None), p) for p in stacks)
    return dict(pair for new, old, p in both if old is not None for pair in pairs(new, old, p))


def inherit(
    sparse: Model, config: Experiment, vocab_size: int, stored: Weights, sources: Mapping[str, str]
) -> Weights:
    """What the dense model has is copied. The rest is new, and adds nothing: its `w_out` is 0."""
    layout, found = placeholders(sparse), {}
    for path in layout:
        module = next((module for module in sources if path.startswith(f"{module}/")), "")
        if (source := sources.get(module, "") + path.removeprefix(module)) in stored:
            found[path] = stored[source]
    key = fold_name(jax.random.key(config.train.seed), "init")
    initial = InitialValues(sparse, config, vocab_size, key)

    def new(path: str) -> np.ndarray:
        if path.endswith("w_out"):
            return np.zeros(layout[path].shape, layout[path].dtype)
        value = np.array(initial[path])
        # So that `top_k.normalize` holds at k = 1 too, as in a run that trained at a larger k.
        return np.asarray(np.maximum(value, 2)) if path.endswith(TRAINED_K) else value

    weights = {p: Deferred(a.shape, a.dtype, functools.partial(new, p)) for p, a in layout.items()}
    for path, dense in found.items():
        layer, like = path.rpartition("/")[0], layout[path]
        if dense.shape[-2:] == like.shape[-2:]:
            dtype = dense.dtype if like.dtype == np.float32 else like.dtype
            spread = functools.partial(np.broadcast_to, shape=like.shape)
            weights[path] = dense.map(spread, dtype, *like.shape)
        elif group := _group_size(module_at(sparse, layer).config, found[f"{layer}/w_in"].shape[1]):
            is_out = path.endswith("w_out")
            fill = functools.partial(_shared_out, dense, group, is_out)
            weights[path] = weights[path].map(fill, like.dtype)
            if is_out and (router := f"{layer}/router/w_logits") in weights:
                alike = functools.partial(np.take, indices=np.arange(len(like)) // group, axis=1)
                weights[router] = weights[router].map(alike, layout[router].dtype)
    return weights


def _group_size(moe: Any, dense_size: int) -> int:
    """How many experts of another width hold a dense layer. A wider one has units to spare.

    The router scores a group's experts alike, so it chooses whole groups, and each of them gets an
    equal part of the group's gate.
    """
    if len(moe.hidden_sizes) > 1 or moe.expert != "ffn":
        return 0  # Other experts cannot be filled, which the comparison of outputs then shows.
    group = math.ceil(dense_size / (size := moe.hidden_sizes[0]))
    if moe.num_experts % group or moe.k % group:
        raise UserError(
            f"it takes {group} experts of moe.hidden_sizes={size} to hold the {dense_size} hidden "
            f"units of a dense layer, so moe.num_experts={moe.num_experts} and moe.k={moe.k} must "
            f"be multiples of {group}."
        )
    return group


def _shared_out(dense: Deferred, group: int, is_out: bool, experts: np.ndarray) -> np.ndarray:
    """Deals the dense layer's hidden units to each group of experts."""
    dense_DxF = group * dense.read().astype(np.float32).T if is_out else dense.read()
    experts_ExDxF = experts.mT if is_out else experts
    size = experts_ExDxF.shape[2]
    for member in range(group):
        units_DxF = dense_DxF[:, member * size :][:, :size]
        experts_ExDxF[member::group, :, : units_DxF.shape[1]] = units_DxF
    return experts


def module_at(model: Model, path: str, *default: Any) -> Any:
    module = model
    for name in path.split("/"):
        module = getattr(module, name, *default)
    return module
