"""Quantile balancing (Su, 2026), as in Kimi K3 and Marin.

A token takes the experts whose score s + b is above its cut, which is its (k + 1)-th largest. So an
expert gets its share k / E of the tokens if that share of its margins s + b - cut is positive.
After each step, b loses the margins' quantile 1 - k / E. No rate and no loss is needed.
"""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.kernels import rows
from moe_transformer.routing.router import Routing
from moe_transformer.routing.top_k import TopK

# Histograms add up over micro-batches and devices, as quantiles do not. Bins are even in
# asinh(margin / _FINE): 1e-5 wide at 0 and 8% of a larger margin, up to 2.
_BINS, _FINE, _BIN = 257, 1e-4, 0.083


@register.router("quantile")
class Quantile(TopK):
    """Sigmoid gates, and a bias that each step sets to what would have balanced that step."""

    losses: ClassVar[Mapping[str, float]] = {}

    def __init__(self, config: Experiment, width: int, num_experts: int, k: int, rngs: nnx.Rngs):
        super().__init__(config, width, num_experts, k, rngs)
        if self.groups.count > 1:
            raise UserError("the router quantile takes no top_k.num_groups.")
        self.bias = nnx.Variable(jnp.zeros(num_experts))
        self.histogram = nnx.Variable(jnp.zeros((_BINS, num_experts)))

    def scores(self, logits_BxLxE: Array) -> Array:
        return jax.nn.sigmoid(logits_BxLxE)

    def __call__(self, x_BxLxD: Array, context: Context) -> Routing:
        logits_BxLxE = self.logits(x_BxLxD)
        scores_BxLxE = self.scores(logits_BxLxE)
        biased_BxLxE = self.without_masked(jax.lax.stop_gradient(scores_BxLxE) + self.bias[...])
        best, ids = rows.top_k(biased_BxLxE, min(self.k + 1, self.num_experts))
        ids_BxLxK = ids[..., : self.k]
        gates_BxLxK = self.scaled(jnp.take_along_axis(scores_BxLxE, ids_BxLxK, -1), ids_BxLxK)
        if context.train and self.k < self.num_experts:
            self._balance(biased_BxLxE - best[..., -1:], context)
        shares_BxLxE = jax.nn.softmax(jax.nn.log_sigmoid(logits_BxLxE))
        return Routing(ids_BxLxK, gates_BxLxK, logits_BxLxE, shares=shares_BxLxE)

    def _balance(self, margins_BxLxE: Array, context: Context) -> None:
        histogram_NxE = self.histogram[...] + _histogram(margins_BxLxE, context.valid)
        is_open_E = ~self.is_masked(jnp.arange(self.num_experts))
        share = self.k / is_open_E.sum()
        excess_E = _upper_quantile(histogram_NxE, share)
        moves_E = is_open_E & histogram_NxE.any(0) & (share < 1) & context.ends_step
        self.bias[...] -= jnp.where(moves_E, excess_E - excess_E.mean(where=is_open_E), 0)
        self.histogram[...] = jnp.where(context.ends_step, 0, histogram_NxE)


def _histogram(margins_BxLxE: Array, valid_BxL: Array) -> Array:
    """A margin is shared by its two nearest bins, so that rounding cannot make a count jump."""
    valid_BxLx1, experts_E = valid_BxL[..., None], jnp.arange(margins_BxLxE.shape[-1])
    places = jnp.arcsinh(jnp.where(valid_BxLx1, margins_BxLxE, 0) / _FINE) / _BIN + _BINS // 2
    lower = (places := places.clip(0, _BINS - 1)).astype(int).clip(max=_BINS - 2)
    zeros_NxE, rest = jnp.zeros((_BINS, len(experts_E))), places - lower
    below_NxE = zeros_NxE.at[lower, experts_E].add(valid_BxLx1 * (1 - rest))
    return below_NxE.at[lower + 1, experts_E].add(valid_BxLx1 * rest)


def _upper_quantile(histogram_NxE: Array, share: Array) -> Array:
    """[E]: the margin that this share of them is above."""
    from_here_NxE = jax.lax.cumsum(histogram_NxE, reverse=True)
    too_many_NxE = from_here_NxE - share * from_here_NxE[0]
    place_E = (too_many_NxE / histogram_NxE.clip(1)).clip(0, 1).sum(0) - 0.5
    return _FINE * jnp.sinh((place_E - _BINS // 2) * _BIN)
