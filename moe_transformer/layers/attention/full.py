"""Global attention, and the choice among the ways to compute it."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer import sharding
from moe_transformer.config import Experiment
from moe_transformer.context import Context
from moe_transformer.errors import TrainingError, UserError
from moe_transformer.kernels.attention import Attended, fused
from moe_transformer.kernels.self_test import self_test, warn_once
from moe_transformer.layers.attention.base import Attention
from moe_transformer.layers.attention.kv_cache import update_kv_cache
from moe_transformer.layers.attention.settings import AttentionConfig
from moe_transformer.layers.layer import State
from moe_transformer.registry import register

DENSE_KEYS = 256
"""Up to this many, `auto` scores all keys at once."""


def is_dense(config: AttentionConfig, keys: int) -> bool:
    return config.mode == "dense" or (config.mode != "blockwise" and keys <= DENSE_KEYS)


@register.layer("global")
class Global(Attention):
    """Each token attends to its whole document or, in a causal stack, to all of it so far."""

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        super().__init__(config, width, rngs)
        extras = [name for name in ("dropout", "softcap", "sink") if getattr(self.config, name)]
        if extras and self.config.mode == "fused":
            raise UserError(f"attention.mode=fused has no attention.{extras[0]}. Use auto.")
        self.can_fuse = self.config.mode in ("auto", "fused") and not extras

    def attend(
        self, q_BxLxHxC: Array, k_BxLxGxC: Array, v_BxLxGxC: Array, context: Context, state: State
    ) -> tuple[Attended, State]:
        # A fused kernel takes whole rows, so on the context axis each device would do all the work.
        is_sharded = sharding.shards("length", jax.sharding.get_abstract_mesh()) > 1
        if state is None and not is_sharded and (kernel := self._fused_kernel(q_BxLxHxC.dtype)):
            arrays = q_BxLxHxC, k_BxLxGxC, v_BxLxGxC, context.segments
            y_BxLxHxC = fused.fused_attention(kernel, *arrays, context.causal)
            # Only a sink reads the log-sum-exp, which these kernels do not differentiate.
            return Attended(y_BxLxHxC, jnp.full(y_BxLxHxC.shape[:-1], jnp.nan)), None
        (k, v), span, state = update_kv_cache((k_BxLxGxC, v_BxLxGxC), context, state)
        dense = is_dense(self.config, k.shape[1])
        return self.attend_over(q_BxLxHxC, k, v, span, context, dense=dense), state

    def choose_kernel(self, dtype: Any) -> str | None:
        kernel = self._fused_kernel(dtype)
        return f"{kernel.__name__} attention" if kernel else None

    def _fused_kernel(self, dtype: Any) -> fused.Kernel | None:
        """The target device's flash attention, if it suits this layer and passes its self-test."""
        spec = fused.Spec(jnp.dtype(dtype), self.key_size, self.value_size)
        kernel = fused.available(spec, sharding.target_device()) if self.can_fuse else None
        if not kernel and self.config.mode == "fused":
            raise UserError(
                "attention.mode=fused needs a TPU, or a GPU with model.dtype=bfloat16 and keys and "
                "values of one size, a multiple of 8 up to 128. Use auto."
            )
        if not (kernel and (fault := self_test(fused.fault, kernel, spec))):
            return kernel
        if self.config.mode == "fused":
            raise TrainingError(f"the fused attention kernel {fault}. Set attention.mode=auto.")
        warn_once(f"THE FUSED ATTENTION KERNEL FAILED ITS SELF-TEST, and is not used: it {fault}.")
        return None
