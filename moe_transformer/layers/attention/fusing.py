"""Attention over a plain band of a document, which an accelerator's flash attention can compute."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core import sharding
from moe_transformer.core.config import Experiment
from moe_transformer.core.context import Context
from moe_transformer.kernels.attention import Attended, fused
from moe_transformer.kernels.attention.selection import PLAIN, AttentionSpec
from moe_transformer.kernels.choice import Kernels
from moe_transformer.layers.attention.base import Attention


class Fusing(Attention):
    must_fuse = False
    """Whether it is an error that no fused kernel can run."""

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        super().__init__(config, width, rngs)
        self._extras = tuple(n for n in ("dropout", "softcap", "sink") if getattr(self.config, n))
        self.can_fuse = self.config.mode in ("auto", "fused") and not self._extras
        self._length = config.train.seq_len

    def fused_band(self, causal: bool) -> fused.Band | None:
        """What a query sees, if that is a band."""
        raise NotImplementedError

    def attend_fused(self, q: Array, k: Array, v: Array, context: Context) -> Attended | None:
        """For a call without a state. None if no kernel suits it."""
        band = self.fused_band(context.causal)
        # A fused kernel takes whole rows, so on the context axis each device would do all the work.
        is_sharded = sharding.shards("length", jax.sharding.get_abstract_mesh()) > 1
        if is_sharded or context.trace == "attention" or not (self.can_fuse and band):
            return None
        spec = AttentionSpec.of(q, k, v, band, must_fuse=self.must_fuse)
        if (name := (context.kernels or Kernels()).of(spec)) == PLAIN:
            return None
        y_BxLxHxC = fused.fused_attention(fused.KERNELS[name], q, k, v, context.segments, band)
        # Only a sink reads the log-sum-exp, which these kernels do not differentiate.
        return Attended(y_BxLxHxC, jnp.full(y_BxLxHxC.shape[:-1], jnp.nan))

    def choose_kernel(self, dtype: Any) -> str | None:
        if not (self.can_fuse and (band := self.fused_band(True))):
            return None
        heads = fused.Heads(jnp.dtype(dtype), self.key_size, self.value_size, self._length, band)
        name = Kernels().of(AttentionSpec(heads, self.must_fuse))
        return None if name == PLAIN else f"{name} attention"
