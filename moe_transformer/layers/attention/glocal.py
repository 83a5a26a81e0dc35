"""Global and local heads in one layer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.kernels.attention import Attended
from moe_transformer.layers.attention.full import Global
from moe_transformer.layers.attention.local import Banded
from moe_transformer.layers.layer import State


@register.layer("glocal")
class Glocal(Banded, Global):
    """The first half of the heads are `global`, and the second half `local`."""

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        super().__init__(config, width, rngs)
        if self.kv_heads % 2:
            name = "num_kv_heads" if self.config.num_kv_heads else "num_heads"
            raise UserError(
                f"glocal halves the heads, and attention.{name}={self.kv_heads} is odd."
            )

    def attend(
        self, q_BxLxHxC: Array, k_BxLxGxC: Array, v_BxLxGxC: Array, context: Context, state: State
    ) -> tuple[Attended, State]:
        q, k, v = (jnp.split(a, 2, 2) for a in (q_BxLxHxC, k_BxLxGxC, v_BxLxGxC))
        cache, ring = state or (None, None)
        far, cache = super().attend(q[0], k[0], v[0], context, cache)
        near, ring = self.attend_nearby(q[1], (k[1], v[1]), context.scope("near"), ring)
        both = jax.tree.map(lambda a, b: jnp.concatenate([a, b], 2), far, near)
        return both, state and (cache, ring)

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        cache = tuple(
            a[:, :, ::2]
            for a in self._projection.empty_kv_cache(len(context.positions), max_length, dtype)
        )
        return cache, tuple(a[:, : self.local.reach] for a in cache)

    def keys_seen(self, length: int) -> float:
        return (length + min(length, self.local.reach)) / 2
