"""A limit on the tokens that an expert takes from a row. It writes the id -1, and nothing else."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from moe_transformer.core.context import Context
from moe_transformer.routing.router import Routing


def limit(
    routing: Routing, context: Context, capacity: int, taken_BxE: Array | None = None
) -> tuple[Routing, Array]:
    """Drops the requests that find their expert full, and returns each row's slots in use.

    The classic order places all first choices and then all second ones, so a later token can
    evict an earlier one. A causal context is served token by token instead.
    """
    wanted_BxLxKxE = routing.chosen(context.valid)
    axes = (0, 1, 2, 3) if context.causal else (0, 2, 1, 3)
    queue = wanted_BxLxKxE.transpose(axes)
    places_BxNxE = queue.reshape(len(queue), -1, queue.shape[-1]).cumsum(1, jnp.int32)
    if taken_BxE is not None:
        places_BxNxE += taken_BxE[:, None]
    has_room_BxLxKxE = (places_BxNxE <= capacity).reshape(queue.shape).transpose(axes)
    kept_BxLxK = (wanted_BxLxKxE & has_room_BxLxKxE).any(-1)
    ids_BxLxK = jnp.where(kept_BxLxK, routing.expert_ids, -1)
    return dataclasses.replace(routing, expert_ids=ids_BxLxK), places_BxNxE[:, -1].clip(
        max=capacity
    )
