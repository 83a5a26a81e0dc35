"""Attention layers. `Attention` has what they share; a kind adds who sees whom."""

from moe_transformer.kernels.attention import Attended, Span
from moe_transformer.layers.attention import (  # noqa: F401 (they register)
    compressed,
    cross,
    experts,
    full,
    glocal,
    grouped,
    latent,
    local,
    local_2d,
    lsh,
)
from moe_transformer.layers.attention.base import Attention
from moe_transformer.layers.attention.by_group import GroupAttention
from moe_transformer.layers.attention.kv_cache import update_kv_cache

__all__ = ["Attended", "Attention", "GroupAttention", "Span", "update_kv_cache"]
