"""The layer contract, and the built-in layers."""

from moe_transformer.context import Context
from moe_transformer.layers import (  # noqa: F401 (they register)
    attention,
    convolution,
    ffn,
    moe,
    positions,
)
from moe_transformer.layers.layer import Layer, State, Stats
from moe_transformer.parameters import project, weight

__all__ = ["Context", "Layer", "State", "Stats", "project", "weight"]
