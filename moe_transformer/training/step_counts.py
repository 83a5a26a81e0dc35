"""Counts the choices of all a step's micro-batches, which `global_balance` needs before the first.

That takes a forward pass of its own. The counts live only within the step.
"""

from typing import Any

import jax.numpy as jnp
from flax import nnx

from moe_transformer.core.parameters import Arrays, arrays
from moe_transformer.layers.moe.routed import StepCounts
from moe_transformer.models import Model
from moe_transformer.models.by_layer import shared_modules

_SO_FAR, _WHOLE = "/_step_counts/so_far", "/_step_counts/whole"


def with_counters(model: Model) -> tuple[Model, Arrays]:
    """Returns a copy of an abstract model whose layers count, and the buffers that it gained."""
    counting = nnx.clone(model)
    layer: Any
    for layer, paths in list(shared_modules(counting)):
        if dict(getattr(getattr(layer, "_loss_weights", None), "items", ())).get("global_balance"):
            shape = (len(paths),) * (len(paths) > 1) + (layer.router.num_experts,)
            layer._step_counts = nnx.data(StepCounts(jnp.zeros(shape, jnp.int32)))
    return counting, {p: a for p, a in arrays(counting).items() if p.endswith((_SO_FAR, _WHOLE))}


def with_totals(buffers: Arrays, after: Arrays) -> Arrays:
    """Returns `buffers` with the step's counts, given the buffers `after` a pass over the step."""
    totals = {p.replace(_SO_FAR, _WHOLE): a for p, a in after.items() if p.endswith(_SO_FAR)}
    return buffers | totals
