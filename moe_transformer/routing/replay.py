"""Rollout routing replay, or R3: training takes the experts that sampling chose."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from moe_transformer.routing.router import Router, Routing

NOT_ROUTED = -2
"""In place of each choice of a token that did not reach the layer, which then chooses anew."""


def replayed(router: Router, routing: Routing, ids_BxLxK: Array) -> Routing:
    """Returns the routing with these experts. A token that has them already keeps its gates."""
    changes_BxLx1 = _changes(routing, ids_BxLxK)[..., None] > 0
    gates_BxLxK = router.gates_for(routing, ids_BxLxK.clip(-1))
    return dataclasses.replace(
        routing,
        expert_ids=jnp.where(changes_BxLx1, ids_BxLxK, routing.expert_ids),
        gates=jnp.where(changes_BxLx1, gates_BxLxK, routing.gates),
    )


def changed_share(routing: Routing, ids_BxLxK: Array, valid_BxL: Array) -> Array:
    """Returns the share of the choices in which the router now differs from these."""
    choices_BxL = _choices(routing, ids_BxLxK)
    return _changes(routing, ids_BxLxK).sum(where=valid_BxL) / choices_BxL.sum(
        where=valid_BxL
    ).clip(1)


def _choices(routing: Routing, ids_BxLxK: Array) -> Array:
    """[B, L]: how many experts a token has, then or now, whichever is more."""
    counts_BxL = jnp.maximum((ids_BxLxK >= 0).sum(-1), (routing.expert_ids >= 0).sum(-1))
    return counts_BxL * (ids_BxLxK[..., 0] != NOT_ROUTED)


def _changes(routing: Routing, ids_BxLxK: Array) -> Array:
    """[B, L]: how many of those it does not have both then and now. Their order does not count."""
    is_kept_BxLxK = (ids_BxLxK[..., None] == routing.expert_ids[..., None, :]).any(-1)
    return _choices(routing, ids_BxLxK) - (is_kept_BxLxK & (ids_BxLxK >= 0)).sum(-1)
