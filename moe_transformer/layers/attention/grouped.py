"""Attention within groups that the layer learns to predict."""

import statistics
from typing import Self

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array
from jax.lax import stop_gradient

from moe_transformer.core.config import Count, Experiment
from moe_transformer.core.context import Context
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.kernels.attention import Span
from moe_transformer.kernels.attention.softmax import FLOOR
from moe_transformer.kernels.linear import project
from moe_transformer.layers.attention.by_group import CapacityConfig, GroupAttention
from moe_transformer.layers.attention.kv_cache import document_span, read
from moe_transformer.layers.attention.settings import AttentionConfig
from moe_transformer.layers.attention.traces import weight_traces
from moe_transformer.layers.layer import LossWeights, State, Stats
from moe_transformer.routing.balance import token_mean

_SMOOTHING = 1e-3


@register.section("grouped")
class GroupedConfig(CapacityConfig):
    num_groups: Count = 4
    """Groups in each head."""
    density: pydantic.PositiveFloat = 2.0
    """How many groups the loss would have a key join."""
    loss_weight: pydantic.NonNegativeFloat = 1e-3
    """The weight of that loss, which alone trains the groups."""

    @pydantic.model_validator(mode="after")
    def _density_can_be_reached(self) -> Self:
        if self.density > self.num_groups:
            raise ValueError(
                f"grouped.density={self.density} is above grouped.num_groups={self.num_groups}."
            )
        return self


@register.layer("grouped")
class Grouped(GroupAttention):
    """A query joins its best group, and a key each group that scores it above 0.

    A document's first key joins them all. The scores learn to predict the attention that follows,
    and their biases to keep the groups at their target sizes.
    """

    sections = (GroupedConfig, AttentionConfig)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        super().__init__(config, width, rngs)
        self.grouped = config[GroupedConfig]
        self.num_groups = self.memberships = groups = self.grouped.num_groups
        scale = self.grouped.loss_weight  # At 0, the costly loss is left out of the program.
        self._loss_weights = LossWeights.of({"groups": scale} if scale else {})
        self._limit_to(self.grouped, shared_first=True)
        self.w_group_q = weight(rngs, (width, self.heads * groups), ("width", "heads"))
        self.w_group_k = weight(rngs, (width, self.kv_heads * groups), ("width", "heads"))
        self.b_group_q = nnx.Param(jnp.zeros(self.heads * groups))
        # Scores start as unit normals, so with this bias the groups start near their target size.
        bias = statistics.NormalDist().inv_cdf(min(max(self.grouped.density / groups, 1e-6), 0.99))
        self.b_group_k = nnx.Param(jnp.full(self.kv_heads * groups, bias, jnp.float32))

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        def scores(w: nnx.Param, bias: nnx.Param) -> tuple[Array, Array]:
            raw = project(stop_gradient(x_BxLxD).astype(jnp.float32), w, precision="highest")
            shape = (*x_BxLxD.shape[:2], -1, self.num_groups)
            return raw.reshape(shape), (raw + bias[...]).reshape(shape)

        raw_q, biased_q = scores(self.w_group_q, self.b_group_q)
        raw_k, biased_k = scores(self.w_group_k, self.b_group_k)
        ids_E, choice = jnp.arange(self.num_groups), biased_q.argmax(-1, keepdims=True)
        joins = (biased_k > 0) | (context.positions == 0)[..., None, None]
        groups = choice, jnp.where(joins, ids_E, -1)

        q = self.queries(x_BxLxD, context.positions)
        k, v = self.keys_and_values(x_BxLxD, context.positions)
        attended, state = self.attend_in_groups(q, k, v, *groups, context, state)
        y_BxLxD = self.output(self.gated(attended, x_BxLxD), x_BxLxD.dtype)
        stats = weight_traces(
            lambda v: self.attend_in_groups(q, k, v, *groups, context, None)[0].values, v, context
        )
        if state is not None or not self.grouped.loss_weight:
            return y_BxLxD, state, stats

        log_total = stop_gradient(attended.log_total)
        query_errors = log_total - jnp.take_along_axis(raw_q, choice, -1)[..., 0]
        query_errors = jnp.where(log_total > FLOOR, query_errors, 0)
        kept, whole = joins, document_span(context.replace(causal=False))
        if self.grouped.capacity and self.grouped.keep == "earliest":
            kept &= _count_before(joins, whole) < self.grouped.capacity
        received = stop_gradient(self._received(*stop_gradient((q, k)), groups, context))
        floor = jnp.log(_SMOOTHING)
        predicted = jnp.logaddexp(floor, jax.nn.logsumexp(jnp.where(kept, raw_k, FLOOR), -1))
        key_errors = jnp.log(received + _SMOOTHING) - predicted

        def crowding(biased: Array, asks: Array, target: float) -> Array:
            """Its gradient lowers the scores of a group that too much of a document asks for."""
            last = jnp.maximum(whole.stop - 1, 0)
            counts = _count_before(asks, whole._replace(own=last)) + read(asks, last)
            lengths = jnp.maximum(whole.stop - whole.start, 1)[..., None, None]
            return (biased * (counts * self.num_groups / (target * lengths) - 1)).sum((2, 3))

        loss_BxL = ((query_errors**2).sum(2) + (key_errors**2).sum(2)) / 2
        loss_BxL += crowding(biased_q, choice == ids_E, 1)
        loss_BxL += crowding(biased_k, joins, self.grouped.density)
        loss = self._loss_weights.read(context)["groups"] * token_mean(loss_BxL, context)
        return y_BxLxD, state, stats | Stats(losses={"groups": loss})

    def _received(self, q: Array, k: Array, groups: tuple[Array, Array], context: Context) -> Array:
        """[B, L, G]: the attention that each key gets, which is the gradient for its value."""

        def total(v: Array) -> Array:
            plain = context.replace(train=False)
            return self.attend_in_groups(q, k, v, *groups, plain, None)[0].values.sum()

        return jax.grad(total)(jnp.zeros((*k.shape[:3], 1)))[..., 0]

    def keys_seen(self, length: int) -> float:
        share = self.grouped.density / self.num_groups
        return min(length * share, self.grouped.capacity or length)


def _count_before(marks_BxS: Array, span: Span) -> Array:
    """[B, L, ...]: the marks in each token's document before the token itself."""
    counts_BxS = jax.lax.cumsum(marks_BxS.astype(jnp.int32), 1) - marks_BxS
    return read(counts_BxS, span.own) - read(counts_BxS, span.start)
