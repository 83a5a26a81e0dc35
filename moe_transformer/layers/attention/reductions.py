"""The ways in which `compressed` turns a block of tokens [..., factor, D] into one vector."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.parameters import weight
from moe_transformer.kernels.linear import project


class Reduction(nnx.Module):
    leads: ClassVar[bool] = True
    """Whether a document's first token is an entry too, so that every query sees something."""

    def __init__(self, factor: int, width: int, heads: int, size: int, rngs: nnx.Rngs):
        pass

    def __call__(self, blocks: Array) -> Array:
        raise NotImplementedError


class Convolution(Reduction):
    """A convolution whose stride is its size (Liu et al., 2018)."""

    def __init__(self, factor: int, width: int, heads: int, size: int, rngs: nnx.Rngs):
        self.w = weight(rngs, (factor * width, width), (None, "width"), active=1 / factor)
        self.b = nnx.Param(jnp.zeros(width))

    def __call__(self, blocks: Array) -> Array:
        joined = blocks.reshape(*blocks.shape[:-2], -1)
        return project(joined, self.w, bias=self.b)


class Pooling(Reduction):
    """For each head, one softmax over all the block's pairs weighs its values."""

    def __init__(self, factor: int, width: int, heads: int, size: int, rngs: nnx.Rngs):
        self.heads = heads
        self.w_q, self.w_k, self.w_v = (
            weight(rngs, (width, heads * size), ("width", "heads")) for _ in range(3)
        )
        self.w_o = weight(rngs, (heads * size, width), ("heads", "width"), active=1 / factor)

    def __call__(self, blocks: Array) -> Array:
        shape = (*blocks.shape[:-1], self.heads, -1)
        q, k, v = (project(blocks, w).reshape(shape) for w in (self.w_q, self.w_k, self.w_v))
        logits = jnp.einsum("...ihc,...jhc->...hij", q, k, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(logits * q.shape[-1] ** -0.5, (-2, -1)).sum(-2).astype(v.dtype)
        pooled = jnp.einsum("...hj,...jhc->...hc", weights, v)
        return project(pooled.reshape(*blocks.shape[:-2], -1), self.w_o)


class Mean(Reduction):
    leads = False

    def __call__(self, blocks: Array) -> Array:
        return blocks.mean(-2)


REDUCTIONS = {"conv": Convolution, "attention": Pooling, "mean": Mean}
