"""Normalisation, and the sequences of norm, dropout and residual around a layer."""

from collections.abc import Callable
from typing import Any, Literal

from flax import nnx
from jax import Array
from pydantic import PositiveFloat

from moe_transformer.core.config import Section
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.kernels.rows import rms_norm


@register.section("norm")
class NormConfig(Section):
    kind: Literal["rms", "layer"] = "rms"
    """Layer norm also subtracts the mean and adds a bias."""
    epsilon: PositiveFloat = 1e-6
    """Added to the variance."""
    zero_centered: bool = False
    """Whether an RMSNorm multiplies by 1 + w, with w starting at 0."""

    def build(self, width: int, rngs: nnx.Rngs) -> nnx.RMSNorm | nnx.LayerNorm:
        """The norm computes and returns float32."""
        if self.zero_centered:
            if self.kind != "rms":
                raise UserError("norm.zero_centered needs norm.kind=rms.")
            zeros = nnx.initializers.zeros_init()
            return _ZeroCentered(width, epsilon=self.epsilon, scale_init=zeros, rngs=rngs)
        if self.kind == "rms":
            return _RMSNorm(width, epsilon=self.epsilon, rngs=rngs)
        return nnx.LayerNorm(width, epsilon=self.epsilon, use_fast_variance=False, rngs=rngs)


class _RMSNorm(nnx.RMSNorm):
    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        if mask is not None or self.scale is None:
            return super().__call__(x, mask)
        return rms_norm(x, self.scale[...], self.epsilon)


class _ZeroCentered(nnx.RMSNorm):
    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        assert mask is None and self.scale is not None
        return rms_norm(x, 1 + self.scale[...].astype(float), self.epsilon)


class Process(nnx.Module):
    """Applies letters in order: `n` normalises, `d` drops out, `a` calls `add`."""

    def __init__(
        self,
        steps: str,
        norm: NormConfig,
        dropout: float,
        width: int,
        rngs: nnx.Rngs,
        multiplier: float = 1,
    ):
        self.steps, self.multiplier = steps, multiplier
        self.dropout = dropout
        if "n" in steps:
            self.norm = norm.build(width, rngs)

    def __call__(self, x: Any, context: Context, add: Callable[[Array], Any] | None = None) -> Any:
        for step in self.steps:
            if step == "n":
                x = self.norm(x).astype(x.dtype)
            elif step == "d":
                x = context.dropout(x, self.dropout)
            elif add:
                x = add(x if self.multiplier == 1 else x * self.multiplier)
        return x
