"""Global attention, and the choice among the ways to compute it."""

from typing import Any

from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.kernels.attention import Attended
from moe_transformer.kernels.attention.fused import Band
from moe_transformer.layers.attention.fusing import Fusing
from moe_transformer.layers.attention.kv_cache import KVCache, update_kv_cache
from moe_transformer.layers.attention.settings import AttentionConfig
from moe_transformer.layers.layer import State

DENSE_KEYS = 256
"""Up to this many, `auto` scores all keys at once."""


def is_dense(config: AttentionConfig, keys: int) -> bool:
    return config.mode == "dense" or (config.mode != "blockwise" and keys <= DENSE_KEYS)


@register.layer("global")
class Global(Fusing):
    """Each token attends to its whole document or, in a causal stack, to all of it so far."""

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        super().__init__(config, width, rngs)
        self.must_fuse = self.config.mode == "fused"
        if self.must_fuse and self._extras:
            raise UserError(f"attention.mode=fused has no attention.{self._extras[0]}. Use auto.")

    def fused_band(self, causal: bool) -> Band:
        return Band(causal)

    def attend(
        self, q_BxLxHxC: Array, k_BxLxGxC: Array, v_BxLxGxC: Array, context: Context, state: State
    ) -> tuple[Attended, State]:
        if state is None and (fused := self.attend_fused(q_BxLxHxC, k_BxLxGxC, v_BxLxGxC, context)):
            return fused, None
        (k, v), span, state = update_kv_cache((k_BxLxGxC, v_BxLxGxC), context, state)
        if isinstance(state, KVCache):
            k, v = state.in_place()
        dense = is_dense(self.config, k.shape[1])
        return self.attend_over(q_BxLxHxC, k, v, span, context, dense=dense), state

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        return KVCache.of(super().init_state(context, max_length, dtype))
