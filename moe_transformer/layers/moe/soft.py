"""Experts that read mixtures of tokens. S is a document's slots, and M a row's documents."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Count, Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.kernels.linear import project
from moe_transformer.layers.layer import State, Stats
from moe_transformer.layers.moe.experts import MoEConfig
from moe_transformer.layers.moe.layer import WithExperts
from moe_transformer.routing.documents import document_numbers


@register.section("soft_moe")
class SoftMoEConfig(Section):
    slots: Count = 1
    """For each expert and document."""
    max_documents: Count | None = None
    """Those of a row that get slots of their own. Later ones share the last's. By default all,
    which takes a buffer of S vectors for each token."""


@register.layer("soft_moe")
class SoftMoE(WithExperts):
    """Each expert reads weighted means of a document, for encoders (Puigcerver et al., 2023)."""

    sections = (SoftMoEConfig, MoEConfig)
    breaks: Mapping[str, str] = dict.fromkeys(
        ("causal", "cached_equals_full"), "a slot mixes all the tokens of a document"
    )

    def add_routing(self, config: Experiment, width: int, rngs: nnx.Rngs) -> float:
        if self.config.branch_norms:
            raise UserError("soft_moe takes no moe.branch_norms.")
        self.own = config[SoftMoEConfig]
        slots = self.config.num_experts * self.own.slots
        self.w_slots = weight(rngs, (width, slots), (None, None))
        self.scale = nnx.Param(jnp.ones(()))
        if self.own.max_documents:
            self.breaks = {**self.breaks, "packing_blind": "a row's last documents share slots"}
        return min(slots / config.train.seq_len, self.config.num_experts)

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        batch, length, width = x_BxLxD.shape
        count = min(self.own.max_documents or length, length)
        groups_BxL = jnp.where(context.valid, document_numbers(context).clip(max=count - 1), count)
        unit_BxLxD, unit_DxS = _unit(x_BxLxD.astype(jnp.float32), -1), _unit(self.w_slots[...], 0)
        logits_BxLxS = self.scale[...] * project(unit_BxLxD, unit_DxS, precision="highest")

        def gather(x_LxD: Array, logits_LxS: Array, groups_L: Array) -> tuple[Array, Array]:
            top_MxS = jax.ops.segment_max(jax.lax.stop_gradient(logits_LxS), groups_L, count + 1)
            shares_LxS = jnp.exp(logits_LxS - top_MxS[groups_L])
            totals_MxS = jax.ops.segment_sum(shares_LxS, groups_L, count + 1)
            shares_LxS /= totals_MxS[groups_L]
            slots_MxSxD = jax.ops.segment_sum(
                shares_LxS[..., None] * x_LxD[:, None], groups_L, count
            )
            experts_S = jnp.arange(logits_LxS.shape[1]) // self.own.slots
            return slots_MxSxD, jnp.where(totals_MxS[:count] > 0, experts_S, -1)

        slots_BxMxSxD, ids_BxMxS = jax.vmap(gather)(x_BxLxD, logits_BxLxS, groups_BxL)
        ids = ids_BxMxS.reshape(batch, -1, 1)
        slots = slots_BxMxSxD.reshape(batch, -1, width).astype(x_BxLxD.dtype)
        out_BxMxSxD = self.experts(slots, ids, jnp.ones(ids.shape), context).reshape(
            slots_BxMxSxD.shape
        )
        own_BxLxSxD = out_BxMxSxD[jnp.arange(batch)[:, None], groups_BxL.clip(max=count - 1)]
        y_BxLxD = (jax.nn.softmax(logits_BxLxS)[..., None] * own_BxLxSxD).sum(2)
        return self.plus_shared(y_BxLxD.astype(x_BxLxD.dtype), x_BxLxD, context), state, Stats()

    def mixing_flops(self, length: int) -> float:
        return 4 * math.prod(self.w_slots.shape)


def _unit(x: Array, axis: int) -> Array:
    return x * jax.lax.rsqrt((x**2).sum(axis, keepdims=True) + 1e-6)
