"""Attention layers. `Attention` has what they share; a kind adds who sees whom."""

from moe_transformer.layers.attention import full  # noqa: F401 (it registers)
from moe_transformer.layers.attention.base import Attention

__all__ = ["Attention"]
