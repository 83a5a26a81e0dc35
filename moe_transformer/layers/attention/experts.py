"""A mixture of attention experts."""

import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Count, Experiment, Grows, Section
from moe_transformer.core.context import Context
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.kernels.linear import project, project_grouped
from moe_transformer.layers.attention.by_group import GroupAttention
from moe_transformer.layers.attention.settings import AttentionConfig
from moe_transformer.layers.attention.traces import weight_traces
from moe_transformer.layers.layer import State, Stats
from moe_transformer.layers.moe.routed import (
    RoutedConfig,
    chosen_ids,
    routing_stats,
    routing_traces,
    usage,
    with_replay,
)


@register.section("expert_attention")
class ExpertAttentionConfig(RoutedConfig):
    expand: Annotated[int, pydantic.Field(ge=1, le=64)] = 1
    """Into how many tokens each is first projected. They are projected back into one after."""
    expanded_size: Annotated[Count | None, Grows.WITH_WIDTH] = None
    """The width of those tokens. By default the model's."""


@register.layer("expert_attention")
class ExpertAttention(GroupAttention):
    """Sends each token to k attention experts, in each of which it sees the tokens sent there."""

    sections = (ExpertAttentionConfig, AttentionConfig)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.experts = experts = config[ExpertAttentionConfig]
        self.num_groups = experts.num_experts
        inner = experts.expanded_size or width
        self.router = experts.build_router(config, inner, rngs)
        self._loss_weights = experts.loss_weights(self.router)
        super().__init__(config, inner, rngs)
        self.expands = experts.expand > 1 or inner != width
        if self.expands:
            self.w_expand = weight(rngs, (width, experts.expand * inner), ("width", None))
            self.w_compress = weight(rngs, (experts.expand * inner, width), (None, "width"))

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        (batch, length, _), experts, x = x_BxLxD.shape, self.experts, x_BxLxD
        if self.expands:
            x = project(x, self.w_expand).reshape(batch, length * experts.expand, -1)
            context = _repeated(context, experts.expand)
        routing, stats = with_replay(self, self.router(x.astype(jnp.float32), context), context)
        traces = {name: a.reshape(batch, length, -1) for name, a in stats.traces.items()}
        stats |= Stats(traces=traces)

        # From here each of a token's k choices is a token of its own.
        chosen = chosen_ids(self.router, routing, context)
        chosen = jnp.where(chosen < experts.num_experts, chosen, -1)
        ids_BxN = chosen.reshape(batch, -1)
        copies = routing.expert_ids.shape[-1]

        by_expert = functools.partial(project_grouped, ids=ids_BxN)
        x_BxNxD, positions = x.repeat(copies, 1), context.positions.repeat(copies, 1)
        q = self.queries(x_BxNxD, positions, by_expert)
        k, v = self.keys_and_values(x_BxNxD, positions, by_expert)
        groups = (ids_BxN[..., None, None].repeat(n, 2) for n in (self.heads, self.kv_heads))
        rest: Any = *groups, _repeated(context, copies)
        attended, state = self.attend_in_groups(q, k, v, *rest, state)  # type: ignore
        attended = self.gated(attended, x_BxNxD, by_expert)
        y = self.output(attended, x.dtype, by_expert).reshape(*routing.gates.shape, -1)

        gates = jnp.where(ids_BxN.reshape(routing.gates.shape) >= 0, routing.gates, 0)
        y = (gates[..., None] * y).sum(2).astype(x.dtype)
        if self.expands:
            y = project(y.reshape(batch, length, -1), self.w_compress)

        def by_token(v_BxSxGxC: Array) -> Array:
            """A token's copies have one value, and the result is their mean."""
            v_BxNxGxC = v_BxSxGxC.repeat(v.shape[1] // length, 1)
            found = self.attend_in_groups(q, k, v_BxNxGxC, *rest, None)[0].values  # type: ignore
            return found.reshape(batch, length, -1, *found.shape[2:]).mean(2)

        stats |= routing_stats(self, routing, context)
        ids, gates, logits = (
            a.reshape(batch, length, -1) for a in (ids_BxN, gates, routing.logits)
        )
        stats |= routing_traces(ids, gates, logits, context) | usage(chosen, context)
        return y, state, stats | weight_traces(by_token, v[:, :length], context)

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        x = jax.ShapeDtypeStruct((*context.positions.shape, self.w_q.shape[1]), jnp.float32)
        routing = jax.eval_shape(lambda router, x: router(x, context), self.router, x)
        slots = max_length * self.experts.expand * routing.expert_ids.shape[-1]
        return super().init_state(context, slots, dtype)

    def keys_seen(self, length: int) -> float:
        return length * (self.experts.expand * self.router.k) ** 2 / self.experts.num_experts

    @classmethod
    def sections_used(cls, config: Experiment) -> tuple[type[Section], ...]:
        return (*cls.sections, *register.router[config[ExpertAttentionConfig].router].sections)

    def _matrix(self, rngs: nnx.Rngs, shape: tuple[int, int], axes: tuple[str, str]) -> nnx.Param:
        count = self.experts.num_experts
        return weight(
            rngs, (count, *shape), (None, *axes), active=self.router.expected_experts() / count
        )


def _repeated(context: Context, times: int) -> Context:
    """The context in which each token has become `times` consecutive ones."""
    fields = {name: getattr(context, name) for name in ("segments", "tokens", "tasks")}
    positions = context.positions[..., None] * times + jnp.arange(times)
    repeated = jax.tree.map(lambda a: a.repeat(times, 1), fields)
    return context.replace(positions=positions.reshape(len(positions), -1), **repeated)
