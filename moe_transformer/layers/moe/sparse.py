"""The mixture-of-experts layer: routing decides, the kernel computes, the mesh moves."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.layers.layer import EXPERTS_PER_TOKEN, State, Stats
from moe_transformer.layers.moe.base import WithExperts
from moe_transformer.layers.moe.experts import MoEConfig
from moe_transformer.layers.moe.routed import chosen_ids, routing_stats, routing_traces, usage
from moe_transformer.routing.capacity import limit


@register.layer("moe")
class MoE(WithExperts):
    """Sends each token to k experts, and adds their outputs by its gates."""

    capacity: int | None = None

    def add_routing(self, config: Experiment, width: int, rngs: nnx.Rngs) -> float:
        moe = self.config
        self.router = moe.build_router(config, width, rngs)
        self._loss_weights = moe.loss_weights(self.router)
        if self.is_fine_grained and self.router.k != moe.k:
            raise UserError(f"moe.granularity multiplies k, and the router {moe.router} fixes it.")
        if moe.capacity_factor:
            if not self.router.tokens_choose:
                raise UserError(f"the router {moe.router} takes no moe.capacity_factor.")
            # Of the configured length and not the array's, so that decoding drops the same tokens.
            tokens = moe.capacity_factor * config.train.seq_len
            self._slots = tokens * self.router.k
            self._share_slots(moe.num_experts)
            self.block_sizes = (math.ceil(tokens),)
            self.breaks = {"packing_blind": "the documents of a row share an expert's slots"}
        return self.router.expected_experts()

    def _share_slots(self, experts: int) -> None:
        self.capacity = max(math.ceil(round(self._slots / experts, 6)), 1)

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        routing = self.router(x_BxLxD.astype(jnp.float32), context)
        stats = routing_stats(self._loss_weights, routing, context)
        if self.capacity:
            asked = stats.counts["experts"].sum()
            routing, taken_BxE = limit(routing, context, self.capacity, state)
            dropped = asked - routing.counts(context.valid).sum()
            stats |= Stats(means={"drop_rate": dropped / jnp.maximum(asked, 1)})
            state = None if state is None else taken_BxE
        ids_BxLxK, gates_BxLxK = chosen_ids(self.router, routing, context), routing.gates
        stats |= routing_traces(ids_BxLxK, gates_BxLxK, routing.logits, context)
        is_zero_BxLxK = ids_BxLxK >= self.config.num_experts
        ids_BxLxK = jnp.where(is_zero_BxLxK, -1, ids_BxLxK)
        y_BxLxD = self.experts(x_BxLxD, ids_BxLxK, gates_BxLxK, context)
        if routing.logits.shape[-1] > self.config.num_experts:
            passed_BxLx1 = gates_BxLxK.sum(-1, where=is_zero_BxLxK, keepdims=True)
            y_BxLxD += (passed_BxLx1 * x_BxLxD).astype(y_BxLxD.dtype)
        if context.trace == "routing":
            stats |= Stats(traces={EXPERTS_PER_TOKEN: (ids_BxLxK >= 0).sum(-1, dtype=jnp.float32)})
        if context.trace == "saliency":
            stats |= self._saliency(x_BxLxD, ids_BxLxK, gates_BxLxK, context)
        return self.plus_shared(y_BxLxD, x_BxLxD, context), state, stats | usage(ids_BxLxK, context)

    def _saliency(
        self, x_BxLxD: Array, ids_BxLxK: Array, gates_BxLxK: Array, context: Context
    ) -> Stats:
        """The norm of each choice's gated output."""

        def norms(choice: Any) -> Array:
            ids_BxL, gates_BxL = choice
            y_BxLxD = self.experts(x_BxLxD, ids_BxL[..., None], gates_BxL[..., None], context)
            return jnp.linalg.norm(y_BxLxD.astype(jnp.float32), axis=-1)

        norms_KxBxL = jax.lax.map(norms, [jnp.moveaxis(a, -1, 0) for a in (ids_BxLxK, gates_BxLxK)])
        return Stats(traces={"expert_ids": ids_BxLxK, "norms": jnp.moveaxis(norms_KxBxL, 0, -1)})

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        """Each expert's slots in use."""
        shape = len(context.positions), max(self.config.num_experts, self.router.num_experts)
        return jnp.zeros(shape, jnp.int32) if self.capacity else None

    @classmethod
    def sections_used(cls, config: Experiment) -> tuple[type[Section], ...]:
        return (*super().sections_used(config), *register.router[config[MoEConfig].router].sections)
