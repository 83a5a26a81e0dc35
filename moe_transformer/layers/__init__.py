"""The layer contract, and the built-in layers."""

from moe_transformer.core.context import Context
from moe_transformer.core.parameters import weight
from moe_transformer.kernels.linear import project
from moe_transformer.layers import (  # noqa: F401 (they register)
    attention,
    conv,
    ffn,
    moe,
    ngram,
    positions,
    recurrent,
    rescale,
)
from moe_transformer.layers.layer import Layer, State, Stats
from moe_transformer.layers.moe.experts import Expert

__all__ = ["Context", "Expert", "Layer", "State", "Stats", "project", "weight"]
