"""Multi-head and grouped-query attention (GQA): from tokens to heads, and back."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.kernels.rows import rms_norm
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
    rotary_size: int
    value_epsilon: float | None = dataclasses.field(default=None, kw_only=True)
    """That of the values' norm, if they have one."""

    @classmethod
    def of(cls, config: Experiment, width: int) -> Self:
        own = config[AttentionConfig]
        if not own.key_size and width % own.num_heads:
            raise UserError(
                f"attention.num_heads={own.num_heads} does not divide the width, {width}. "
                "Change it or model.hidden_size, or set attention.key_size."
            )
        size, kv_heads = own.key_size or width // own.num_heads, own.num_kv_heads or own.num_heads
        turning = int(size * own.rotary_share)
        sizes = own.num_heads, kv_heads, size, own.value_size or size
        epsilon = config[NormConfig].epsilon if own.value_norm else None
        return cls(*sizes, own.qk_norm, turning, value_epsilon=epsilon)

    def weights(
        self, config: Experiment, width: int, matrix: Matrix, rngs: nnx.Rngs
    ) -> dict[str, Any]:
        found: dict[str, Any] = {
            "w_q": matrix((width, self.heads * self.key_size), ("width", "heads")),
            "w_k": matrix((width, self.kv_heads * self.key_size), ("width", "heads")),
            "w_v": matrix((width, self.kv_heads * self.value_size), ("width", "heads")),
            "w_o": matrix((self.heads * self.value_size, width), ("heads", "width")),
        }
        if config[AttentionConfig].keys_as_values:
            del found["w_v"]
        if self.qk_norm:
            norm = config[NormConfig].model_copy(update={"kind": "rms"})
            each = config[AttentionConfig].qk_norm_scope == "head"
            for name, heads in (("q_norm", self.heads), ("k_norm", self.kv_heads)):
                found[name] = norm.build((1 if each else heads) * self.key_size, rngs)
        return found | biases(config, found, "q", "k", "v")

    def queries(self, w: Any, x_BxLxD: Array, encode: Encode, by: Project) -> Array:
        q = affine(w, "q", x_BxLxD, by).reshape(*x_BxLxD.shape[:2], self.heads, -1)
        return encode((_normed(q, w.q_norm) if self.qk_norm else q) * w.query_scale)

    def keys_and_values(
        self, w: Any, x_BxLxD: Array, encode: Encode, by: Project
    ) -> tuple[Array, Array]:
        shape = (*x_BxLxD.shape[:2], self.kv_heads, -1)
        k = affine(w, "k", x_BxLxD, by).reshape(shape)
        v = k if w.config.keys_as_values else affine(w, "v", x_BxLxD, by).reshape(shape)
        if self.value_epsilon:
            v = rms_norm(v, jnp.ones(self.value_size), self.value_epsilon).astype(v.dtype)
        return encode(_normed(k, w.k_norm) if self.qk_norm else k), v

    def output(self, w: Any, y_BxLxHxC: Array, by: Project) -> Array:
        return affine(w, "o", y_BxLxHxC.reshape(*y_BxLxHxC.shape[:2], -1), by)

    def shrinking(self, factors_H: Array) -> dict[str, Array]:
        """For each weight, its columns' factors that multiply each head's logits by these."""
        names, is_shared = ("w_q", "b_q"), self.kv_heads < self.heads
        each = (factors_H if is_shared else factors_H**0.5).repeat(self.key_size)
        return dict.fromkeys(names if is_shared else (*names, "w_k", "b_k"), each)

    def empty_kv_cache(self, rows: int, slots: int, dtype: Any) -> State:
        sizes = self.key_size, self.value_size
        return tuple(jnp.zeros((rows, slots, self.kv_heads, size), dtype) for size in sizes)


def biases(config: Experiment, weights: dict[str, Any], *names: str) -> dict[str, nnx.Param]:
    """`b_NAME` for each `w_NAME` that `attention.bias` asks for."""
    wanted = {None: (), "qkv": names, "all": (*names, "o")}[config[AttentionConfig].bias]
    sizes = {name: weights[f"w_{name}"].shape[-1] for name in wanted if f"w_{name}" in weights}
    return {f"b_{name}": nnx.Param(jnp.zeros(size)) for name, size in sizes.items()}


def affine(w: Any, name: str, x: Array, by: Project) -> Array:
    y, bias = by(x, getattr(w, f"w_{name}")), getattr(w, f"b_{name}", None)
    return y if bias is None else y + bias[...].astype(y.dtype)


def _normed(a_BxLxHxC: Array, norm: nnx.RMSNorm | nnx.LayerNorm) -> Array:
    """Over one head or over all, whichever is as wide as the norm."""
    groups = a_BxLxHxC.reshape(*a_BxLxHxC.shape[:2], -1, norm.num_features)
    return norm(groups).reshape(a_BxLxHxC.shape).astype(a_BxLxHxC.dtype)
