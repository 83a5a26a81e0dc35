"""Routing with no weights."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.kernels import rows
from moe_transformer.kernels.hashing import mix
from moe_transformer.routing.router import Router, Routing


@register.router("hash")
class Hash(Router):
    """k fixed, distinct experts for each token id, with equal gates (Roller et al., 2021)."""

    def __init__(self, config: Experiment, width: int, num_experts: int, k: int, rngs: nnx.Rngs):
        super().__init__(config, width, num_experts, k, rngs)
        self.salts = nnx.Variable(jax.random.bits(rngs.params(), (num_experts,), jnp.uint32))

    def __call__(self, x_BxLxD: Array, context: Context) -> Routing:
        if context.tokens is None:
            raise UserError("the router hash needs token ids, and an image's encoder has none.")
        hashes_BxLxE = mix(mix(context.tokens.astype(jnp.uint32))[..., None] + self.salts[...])
        _, ids_BxLxK = rows.top_k(
            self.without_masked((hashes_BxLxE >> 8).astype(jnp.float32)), self.k
        )
        gates_BxLxK = jnp.full(ids_BxLxK.shape, 1 / self.k)
        return Routing(ids_BxLxK, gates_BxLxK, jnp.zeros(hashes_BxLxE.shape))
