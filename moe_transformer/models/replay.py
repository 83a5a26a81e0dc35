"""Reads the choices of a model's routers, and gives them back to it for routing replay."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.errors import UserError
from moe_transformer.layers import Stats
from moe_transformer.layers.moe.routed import CHOICES, Replay
from moe_transformer.models.by_layer import shared_modules
from moe_transformer.models.model import Model
from moe_transformer.routing.replay import NOT_ROUTED


def choices_in(stats: Stats, shape: tuple[int, ...]) -> dict[str, Array]:
    """Returns `[B, L, K]` for each layer's path, from a call under `trace="choices"`.

    A layer that sees other rows than the batch's `shape`, such as pooled ones, has none.
    """
    return {
        key.removesuffix(f"/{CHOICES}"): jnp.where(trace < 0, NOT_ROUTED, trace - 1)
        for key, trace in stats.traces.items()
        if key.endswith(f"/{CHOICES}") and trace.shape[:2] == shape
    }


def replaying(model: Model, routes: Mapping[str, Array], *, takes: bool = True) -> Model:
    """Returns a copy whose layers compare their choices with `routes`, and may take those."""
    copy, unused = nnx.clone(model), set(routes)
    layer: Any
    for layer, paths in list(shared_modules(copy)):
        if unused.issuperset(paths):
            unused -= set(paths)
            ids = jnp.stack([routes[path] for path in paths])
            layer._replay = nnx.data(Replay(ids if len(paths) > 1 else ids[0], takes))
    if unused:
        raise UserError(
            f"there are routes for {min(unused)}, which is no layer of this model. A layer that "
            'wraps others must merge their statistics under their attribute\'s name, as in "inner".'
        )
    return copy
