"""The expert FFN in Pallas Mosaic GPU, for Hopper. P is the rows of all tiles, padding included."""

from moe_transformer.kernels.moe.gpu.ffn import gpu_ffn
from moe_transformer.kernels.moe.gpu.support import unsupported_reason

__all__ = ["gpu_ffn", "unsupported_reason"]
