"""Pure array functions. Shapes: T tokens, D width, E experts, K choices, F hidden, R tile rows."""

from moe_transformer.kernels.activations import ACTIVATIONS, ClampedSwiGLU
from moe_transformer.kernels.moe.ffn import expert_ffn

__all__ = ["ACTIVATIONS", "ClampedSwiGLU", "expert_ffn"]
