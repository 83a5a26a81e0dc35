"""Mixture-of-depths."""

import math
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Needs, Section
from moe_transformer.core.context import Context
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.kernels.linear import project
from moe_transformer.layers.layer import Layer, State, Stats
from moe_transformer.layers.moe.compaction import init_chosen, run_chosen
from moe_transformer.routing import token_mean
from moe_transformer.routing.documents import document_length, document_rank


@register.section("mod")
class DepthsConfig(Section):
    share: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.125
    """Of the tokens, those that go through the wrapped layers."""
    selection: Literal["threshold", "top"] = "threshold"
    """Those above a running quantile of the scores, which is causal, or each document's best.
    A causal stack always evaluates and decodes by the threshold."""
    slack: Annotated[float, pydantic.Field(ge=1), Needs("selection", ("threshold",))] = 1.25
    """In training by the threshold, a row's capacity over its share. Later tokens find it full."""


@register.layer("mod")
class MixtureOfDepths(Layer):
    """Only some tokens go through the layers that it wraps (Raposo et al., 2024)."""

    sections = (DepthsConfig,)
    wraps = True
    residual = False
    keeps_grid = False

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.config = config[DepthsConfig]
        self.inner_share = self.config.share
        self.w_score = weight(rngs, (width, 1), (None, None))
        self.threshold = nnx.Variable(jnp.zeros(()))
        self.breaks = (
            {"causal": "training ranks all the tokens of a document"}
            if self.config.selection == "top"
            else {"packing_blind": "in training, the documents of a row share its capacity"}
        )

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        unit_BxLxD = jax.nn.standardize(x_BxLxD.astype(jnp.float32), mean=jnp.zeros(()))
        scores_BxL = project(unit_BxLxD, self.w_score, precision="highest")[..., 0]
        wanted_BxL, capacity = self._choose(scores_BxL, context)
        chosen_BxL = wanted_BxL & (wanted_BxL.cumsum(1) <= capacity)
        if context.train:
            self._follow(scores_BxL, context)

        y_BxLxD, state, stats = run_chosen(
            self.inner, x_BxLxD, chosen_BxL, capacity, context, state
        )
        gates_BxLx1 = jax.nn.sigmoid(scores_BxL)[..., None].astype(x_BxLxD.dtype)
        gated_BxLxD = gates_BxLx1 * (y_BxLxD - x_BxLxD)
        means = {
            "share": token_mean(chosen_BxL, context),
            "drop_rate": (wanted_BxL & ~chosen_BxL).sum() / jnp.maximum(wanted_BxL.sum(), 1),
        }
        y_BxLxD = x_BxLxD + jnp.where(chosen_BxL[..., None], gated_BxLxD, 0)
        return y_BxLxD, state, Stats(means=means) | stats

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        return init_chosen(self.inner, context, max_length, dtype)

    def _choose(self, scores_BxL: Array, context: Context) -> tuple[Array, int]:
        """The tokens that should go in, and how many of a row can."""
        share, length = self.config.share, scores_BxL.shape[1]
        if self.config.selection == "top" and (context.train or not context.causal):
            ranks_BxL = document_rank(scores_BxL[..., None], context)[..., 0]
            best_BxL = ranks_BxL + 1 <= share * document_length(context) + 1e-3
            return best_BxL & context.valid, math.ceil(share * length)
        capacity = min(math.ceil(self.config.slack * share * length), length)
        above_BxL = (scores_BxL > self.threshold[...]) | (share == 1)
        return above_BxL & context.valid, capacity if context.train else length

    def _follow(self, scores_BxL: Array, context: Context) -> None:
        """Moves the threshold halfway to the score that this micro-batch's share lies above."""
        real_BxL = jnp.where(context.valid, jax.lax.stop_gradient(scores_BxL), jnp.nan)
        gap = jnp.nanquantile(real_BxL, 1 - self.config.share) - self.threshold[...]
        self.threshold[...] += jnp.where(context.valid.any(), gap / 2, 0)
