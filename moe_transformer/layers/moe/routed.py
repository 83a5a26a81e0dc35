"""What the layers that route tokens to experts share: their settings and their statistics."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from flax.core import FrozenDict
from jax import Array

from moe_transformer.core.config import Affects, Count, Experiment, Section, name_in, section_name
from moe_transformer.core.context import Context
from moe_transformer.core.registry import register
from moe_transformer.layers.layer import BY_SOURCE, EXPERTS_PER_TOKEN, LossWeights, Stats
from moe_transformer.routing import Router, Routing, balance
from moe_transformer.routing.balance import token_mean
from moe_transformer.routing.replay import changed_share, replayed

CHOICES = "choices"
"""The trace of a router's own choices, before any capacity."""
ROUTE_CHANGES = "route_changes"
"""The mean that says what share of the replayed choices the router would now make otherwise."""

_Weights = Annotated[
    Mapping[Annotated[str, name_in(register.balance_loss)], pydantic.NonNegativeFloat],
    pydantic.AfterValidator(lambda weights: FrozenDict(weights)),
    pydantic.PlainSerializer(dict),
]


class RoutedConfig(Section):
    num_experts: Count = 8
    """Experts in each layer."""
    k: Count = 2
    """Experts for each token."""
    router: Annotated[str, name_in(register.router)] = "top_k"
    """See `moe list routers`."""
    masked_experts: tuple[pydantic.NonNegativeInt, ...] = ()
    """Experts that no token may use, by their numbers from 0. The router chooses among the rest."""
    losses: Annotated[_Weights, Affects.RECIPE] = FrozenDict()
    """Weights of load balancing losses, as in `moe.losses.z=0`, over the router's own."""

    @pydantic.model_validator(mode="after")
    def _k_fits(self) -> Self:
        if self.k > self.num_experts:
            name = section_name(type(self))
            raise ValueError(f"{name}.k={self.k} is above {name}.num_experts={self.num_experts}.")
        masked = set(self.masked_experts)
        if masked and not (max(masked) < self.num_experts >= len(masked) + self.k):
            raise ValueError(
                f"{section_name(type(self))}.masked_experts must be below {self.num_experts}, and "
                f"leave {self.k} experts."
            )
        return self

    def build_router(self, config: Experiment, width: int, rngs: nnx.Rngs) -> Router:
        router = register.router[self.router](config, width, self.num_experts, self.k, rngs)
        if self.masked_experts:
            router.masked = self.masked_experts
        return router

    def loss_weights(self, router: Router) -> LossWeights:
        """A step computes a built-in loss even at a weight of 0. Another might not be finite."""
        weights = {**router.losses, **self.losses}.items()
        return LossWeights.of(
            {n: w for n, w in weights if w or register.balance_loss[n] is getattr(balance, n, None)}
        )


class StepCounts(nnx.Module):
    """What training/step_counts.py gives a layer that has the loss `global_balance`."""

    def __init__(self, zeros: Any) -> None:
        self.so_far, self.whole = nnx.Variable(zeros), nnx.Variable(zeros)


class Replay(nnx.Module):
    """What models/replay.py gives a layer: the choices `[B, L, K]` that sampling made in it."""

    def __init__(self, ids: Any, is_taken: bool) -> None:
        self.ids, self.is_taken = nnx.Variable(ids), is_taken


def with_replay(layer: Any, routing: Routing, context: Context) -> tuple[Routing, Stats]:
    """Of a layer that has a `router`: traces its choices, or replays earlier ones."""
    if context.trace == "choices":  # From 1, as a layer that skips a token gives it -1.
        return routing, Stats(traces={CHOICES: routing.expert_ids + 1})
    if not (replay := getattr(layer, "_replay", None)):
        return routing, Stats()
    ids_BxLxK = replay.ids[...]
    if context.slots is not None:
        ids_BxLxK = jnp.take_along_axis(ids_BxLxK, context.slots[..., None], 1)
    ids_BxLxK = ids_BxLxK.reshape(routing.expert_ids.shape)
    stats = Stats(means={ROUTE_CHANGES: changed_share(routing, ids_BxLxK, context.valid)})
    return replayed(layer.router, routing, ids_BxLxK) if replay.is_taken else routing, stats


def routing_stats(layer: Any, routing: Routing, context: Context) -> Stats:
    """Of a layer that has `_loss_weights`."""
    entropy_BxL = jax.scipy.special.entr(routing.probabilities).sum(-1)
    counts = {"experts": routing.counts(context.valid)}
    if step_counts := getattr(layer, "_step_counts", None):
        step_counts.so_far[...] += counts["experts"]
        routing = dataclasses.replace(routing, step_counts=step_counts.whole[...])
    if context.sources is not None:
        own_PxBxL = (context.sources.T > 0)[..., None] & context.valid
        counts[f"experts{BY_SOURCE}"] = jax.vmap(routing.counts)(own_PxBxL)
    return Stats(
        losses={
            name: scale * register.balance_loss[name](routing, context)
            for name, scale in layer._loss_weights.read(context).items()
        }
        | dict(routing.losses),
        means={"router_entropy": token_mean(entropy_BxL, context), **routing.metrics},
        counts=counts,
    )


def chosen_ids(router: Router, routing: Routing, context: Context) -> Array:
    """With -1 at padding, and for a masked expert that the router chose all the same."""
    is_real_BxLxK = context.valid[..., None] & ~router.is_masked(routing.expert_ids)
    return jnp.where(is_real_BxLxK, routing.expert_ids, -1)


def usage(ids_BxLxK: Array, context: Context) -> Stats:
    """Of the ids that the experts are given."""
    return Stats(means={EXPERTS_PER_TOKEN: token_mean((ids_BxLxK >= 0).sum(-1), context)})


def routing_traces(
    ids_BxLxK: Array, gates_BxLxK: Array, logits_BxLxE: Array, context: Context
) -> Stats:
    if context.trace != "routing":
        return Stats()
    gates_BxLxK = jnp.where(ids_BxLxK < 0, 0, gates_BxLxK)
    return Stats(traces={"expert_ids": ids_BxLxK, "gates": gates_BxLxK, "logits": logits_BxLxE})
