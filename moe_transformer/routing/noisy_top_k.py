"""The router of the first sparsely gated mixture of experts."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.context import Context
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.kernels import rows
from moe_transformer.kernels.linear import project
from moe_transformer.routing.router import LinearRouter, Routing

_MIN_NOISE = 0.01


@register.router("noisy_top_k")
class NoisyTopK(LinearRouter):
    """A softmax over the k largest logits, with learned Gaussian noise (Shazeer et al., 2017).

    At k = 1 every gate is 1, so only the balance losses train this router.
    """

    losses: ClassVar[Mapping[str, float]] = {"importance": 0.01, "load": 0.01}

    def __init__(self, config: Experiment, width: int, num_experts: int, k: int, rngs: nnx.Rngs):
        super().__init__(config, width, num_experts, k, rngs)
        self.w_noise = weight(rngs, (width, num_experts), (None, None), std=0.0)

    def __call__(self, x_BxLxD: Array, context: Context) -> Routing:
        clean_BxLxE = self.logits(x_BxLxD)
        if not context.train:
            top_BxLxK, ids_BxLxK = rows.top_k(clean_BxLxE, self.k)
            return Routing(ids_BxLxK, jax.nn.softmax(top_BxLxK), clean_BxLxE)

        raw_BxLxE = project(x_BxLxD, self.w_noise, precision="highest")
        std_BxLxE = jax.nn.softplus(raw_BxLxE) + _MIN_NOISE
        noisy_BxLxE = clean_BxLxE + std_BxLxE * self.noise(context, clean_BxLxE.shape)
        top, ids = rows.top_k(noisy_BxLxE, min(self.k + 1, self.num_experts))
        ids_BxLxK, load_BxLxE = ids[..., : self.k], None
        if self.k < self.num_experts:
            # The chance that an expert would be chosen if only its own noise were drawn again:
            # it has to beat the k-th best of the others.
            chosen_BxLxE = (ids_BxLxK[..., None] == jnp.arange(self.num_experts)).any(-2)
            rival_BxLxE = jnp.where(
                chosen_BxLxE, top[..., self.k, None], top[..., self.k - 1, None]
            )
            load_BxLxE = jax.scipy.special.ndtr((clean_BxLxE - rival_BxLxE) / std_BxLxE)
        return Routing(ids_BxLxK, jax.nn.softmax(top[..., : self.k]), clean_BxLxE, load_BxLxE)

    def noise(self, context: Context, shape: tuple[int, ...]) -> Array:
        return jax.random.normal(context.random_key("noise"), shape, jnp.float32)
