"""Multi-head and grouped-query attention (GQA): from tokens to heads, and back."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.config import Experiment
from moe_transformer.errors import UserError
from moe_transformer.layers.attention.settings import AttentionConfig
from moe_transformer.layers.layer import State
from moe_transformer.layers.norms import NormConfig

Project = Callable[[Array, nnx.Param], Array]
Encode = Callable[[Array], Array]
"""Gives queries or keys `[B, L, H, C]` their positions."""
Matrix = Callable[[tuple[int, int], tuple[str, str]], nnx.Param]


@dataclasses.dataclass(frozen=True)
class Heads:
    """An attention layer's projection: its weights, what it makes of them, and what it caches.

    As with an `Expert`, the layer holds the weights, and is passed as `w`.
    """

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    qk_norm: bool

    @classmethod
    def of(cls, config: Experiment, width: int) -> Self:
        own = config[AttentionConfig]
        if not own.key_size and width % own.num_heads:
            raise UserError(
                f"attention.num_heads={own.num_heads} does not divide the width, {width}. "
                "Change it or model.hidden_size, or set attention.key_size."
            )
        size, kv_heads = own.key_size or width // own.num_heads, own.num_kv_heads or own.num_heads
        return cls(own.num_heads, kv_heads, size, own.value_size or size, own.qk_norm)

    def weights(
        self, config: Experiment, width: int, matrix: Matrix, rngs: nnx.Rngs
    ) -> dict[str, Any]:
        found: dict[str, Any] = {
            "w_q": matrix((width, self.heads * self.key_size), ("width", "heads")),
            "w_k": matrix((width, self.kv_heads * self.key_size), ("width", "heads")),
            "w_v": matrix((width, self.kv_heads * self.value_size), ("width", "heads")),
            "w_o": matrix((self.heads * self.value_size, width), ("heads", "width")),
        }
        if self.qk_norm:
            norm = NormConfig(epsilon=config[NormConfig].epsilon)
            each = config[AttentionConfig].qk_norm_scope == "head"
            for name, heads in (("q_norm", self.heads), ("k_norm", self.kv_heads)):
                found[name] = norm.build((1 if each else heads) * self.key_size, rngs)
        return found

    def queries(self, w: Any, x_BxLxD: Array, encode: Encode, by: Project) -> Array:
        q = by(x_BxLxD, w.w_q).reshape(*x_BxLxD.shape[:2], self.heads, -1)
        return encode((_normed(q, w.q_norm) if self.qk_norm else q) * w.query_scale)

    def keys_and_values(
        self, w: Any, x_BxLxD: Array, encode: Encode, by: Project
    ) -> tuple[Array, Array]:
        shape = (*x_BxLxD.shape[:2], self.kv_heads, -1)
        k, v = (by(x_BxLxD, matrix).reshape(shape) for matrix in (w.w_k, w.w_v))
        return encode(_normed(k, w.k_norm) if self.qk_norm else k), v

    def output(self, w: Any, y_BxLxHxC: Array, by: Project) -> Array:
        return by(y_BxLxHxC.reshape(*y_BxLxHxC.shape[:2], -1), w.w_o)

    def empty_kv_cache(self, rows: int, slots: int, dtype: Any) -> State:
        sizes = self.key_size, self.value_size
        return tuple(jnp.zeros((rows, slots, self.kv_heads, size), dtype) for size in sizes)


def _normed(a_BxLxHxC: Array, norm: nnx.RMSNorm | nnx.LayerNorm) -> Array:
    """Over one head or over all, whichever is as wide as the norm."""
    groups = a_BxLxHxC.reshape(*a_BxLxHxC.shape[:2], -1, norm.num_features)
    return norm(groups).reshape(a_BxLxHxC.shape).astype(a_BxLxHxC.dtype)
