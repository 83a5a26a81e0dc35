"""Layers that route tokens: sparse MoE, Soft MoE and mixture-of-depths."""

from moe_transformer.layers.moe import depths, soft  # noqa: F401 (they register)
from moe_transformer.layers.moe.layer import MoE as MoE
