"""The position encoding of queries and keys: RoPE, or rotary positions (Su et al., 2021)."""

import dataclasses

import numpy as np
from jax import Array

from moe_transformer.kernels.rows import rope


@dataclasses.dataclass(frozen=True)
class RoPE:
    """Turns channel i with channel i + C/2. With no `base`, it encodes nothing."""

    base: float | None

    def __call__(self, a_BxLxHxC: Array, positions_BxL: Array) -> Array:
        if self.base is None:
            return a_BxLxHxC
        half = a_BxLxHxC.shape[-1] // 2
        frequencies = (self.base ** (-np.arange(half) / half)).astype(np.float32)
        return rope(a_BxLxHxC, positions_BxL[..., None] * frequencies)
