"""Balanced assignment by Sinkhorn's iterations.

They scale the rows and columns of exp(logits / temperature) until every expert has an equal share.
A row's scale cannot change that token's choice, so they yield only an offset for each expert.
"""

from collections.abc import Mapping
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import PositiveFloat

from moe_transformer.core.config import Count, Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.registry import register
from moe_transformer.kernels import rows
from moe_transformer.routing.router import LinearRouter, Routing


@register.section("sinkhorn")
class SinkhornConfig(Section):
    batch: Literal["previous", "current"] = "previous"
    """The micro-batch whose offsets a training step uses. The current one holds later tokens.
    Evaluation and decoding use the last that were found."""
    iterations: Count = 10
    """They start from the last offsets."""
    temperature: PositiveFloat = 1.0
    """A lower one balances the first choices more exactly, and needs more iterations."""


@register.router("sinkhorn")
class Sinkhorn(LinearRouter):
    """The top k after Sinkhorn balancing, gated by their probabilities (Clark et al., 2022)."""

    sections = (SinkhornConfig,)
    losses: ClassVar[Mapping[str, float]] = {"z": 0.001}

    def __init__(self, config: Experiment, width: int, num_experts: int, k: int, rngs: nnx.Rngs):
        super().__init__(config, width, num_experts, k, rngs)
        self.config = config[SinkhornConfig]
        self.offsets = nnx.Variable(jnp.zeros(num_experts))
        if self.config.batch == "current":
            reason = "training balances each micro-batch as a whole"
            self.breaks = dict.fromkeys(("causal", "packing_blind", "batch_blind"), reason)

    def __call__(self, x_BxLxD: Array, context: Context) -> Routing:
        logits_BxLxE, offsets_E = self.logits(x_BxLxD), self.offsets[...]
        if context.train:
            self.offsets[...] = self._balancing(jax.lax.stop_gradient(logits_BxLxE), context)
        if self.config.batch == "current":
            offsets_E = self.offsets[...]
        _, ids_BxLxK = rows.top_k(logits_BxLxE + offsets_E, self.k)
        gates_BxLxK = jnp.take_along_axis(rows.softmax(logits_BxLxE), ids_BxLxK, -1)
        return Routing(ids_BxLxK, gates_BxLxK, logits_BxLxE)

    def _balancing(self, logits_BxLxE: Array, context: Context) -> Array:
        temperature, valid_BxLx1 = self.config.temperature, context.valid[..., None]

        def iterate(_: Array, offsets_E: Array) -> Array:
            log_plan_BxLxE = jax.nn.log_softmax((logits_BxLxE + offsets_E) / temperature)
            offsets_E -= temperature * jax.nn.logsumexp(log_plan_BxLxE, (0, 1), where=valid_BxLx1)
            return offsets_E - offsets_E.mean()

        found_E = jax.lax.fori_loop(0, self.config.iterations, iterate, self.offsets[...])
        return jnp.where(valid_BxLx1.any(), found_E, self.offsets[...])
