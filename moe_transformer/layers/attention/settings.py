"""The settings that every kind of attention reads."""

from typing import Annotated, Literal, Self

import pydantic

from moe_transformer.config import METHOD, Count, Rate, Section
from moe_transformer.registry import register


@register.section("attention")
class AttentionConfig(Section):
    num_heads: Count = 4
    """Query heads."""
    num_kv_heads: Count | None = None
    """Key and value heads, each shared by a group of query heads (GQA). By default one for each."""
    key_size: Count | None = None
    """Channels of a query or key head. By default the model's width over `num_heads`."""
    value_size: Count | None = None
    """Channels of a value head. By default `key_size`."""
    rotary: bool = True
    """Whether queries and keys are rotated by their position (RoPE)."""
    rotary_base: pydantic.PositiveFloat = 10_000.0
    """The longest rotary wavelength, over 2π."""
    qk_norm: bool = False
    """Whether queries and keys are RMS-normalised, before they are rotated."""
    qk_norm_scope: Literal["head", "all_heads"] = "head"
    """Whether that norm is of each head apart, with one scale for all, or of all heads at once."""
    softcap: pydantic.PositiveFloat | None = None
    """A bound c on the logits, which become c · tanh(logit / c)."""
    sink: Literal["zero", "learned"] | None = None
    """One more logit, with no value, so that a head can attend to nothing: 0, or learned."""
    dropout: Rate = 0.0
    """Dropout on the attention weights."""
    mode: Annotated[Literal["auto", "dense", "blockwise", "fused"], METHOD] = "auto"
    """How global heads and `cross` compute. See docs/attention.md."""
    tile: Annotated[int, pydantic.Field(ge=2, le=4096), METHOD] = 128
    """How many queries and keys are scored at a time, in all but the dense and fused modes."""

    @pydantic.model_validator(mode="after")
    def _groups_are_even(self) -> Self:
        if self.num_kv_heads and self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"attention.num_kv_heads={self.num_kv_heads} does not divide "
                f"attention.num_heads={self.num_heads}."
            )
        return self
