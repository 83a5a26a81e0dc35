"""The settings that every kind of attention reads."""

from typing import Annotated, Literal, Self

import pydantic

from moe_transformer.core.config import Affects, Count, Grows, Needs, Rate, Section
from moe_transformer.core.registry import register

_NEEDS_ROTARY = Needs("rotary")
_NEEDS_RAMP = Needs("rotary_scaling", ("yarn", "llama3"))


@register.section("attention")
class AttentionConfig(Section):
    num_heads: Annotated[Count, Grows.AS_HEADS] = 4
    """Query heads."""
    num_kv_heads: Annotated[Count | None, Grows.AS_GROUPS] = None
    """Key and value heads, each shared by a group of query heads (GQA). By default one for each."""
    key_size: Count | None = None
    """Channels of a query or key head. By default the model's width over `num_heads`."""
    value_size: Count | None = None
    """Channels of a value head. By default `key_size`."""
    rotary: bool = True
    """Whether queries and keys are rotated by their position (RoPE)."""
    rotary_base: Annotated[pydantic.PositiveFloat, _NEEDS_ROTARY] = 10_000.0
    """The longest rotary wavelength, over 2π."""
    rotary_share: Annotated[float, pydantic.Field(gt=0, le=1), _NEEDS_ROTARY] = 1.0
    """The share of a head's channels that turn, which are its first ones (partial RoPE)."""
    rotary_fastest: Annotated[float, pydantic.Field(gt=0, le=1), _NEEDS_ROTARY] = 1.0
    """p-RoPE: only this share of those pairs turns, the fastest. The rest stand still."""
    rotary_interleaved: Annotated[bool, _NEEDS_ROTARY] = False
    """Whether neighbouring channels turn together, rather than channels i and i + C/2."""
    rotary_scaling: Annotated[Literal["linear", "yarn", "llama3"] | None, _NEEDS_ROTARY] = None
    """The rule that slows the turning, to stretch the context by `rotary_factor`."""
    rotary_factor: Annotated[float, pydantic.Field(ge=1)] = 1.0
    """How many times slower a fully scaled channel turns."""
    rotary_length: Annotated[Count, _NEEDS_RAMP] = 4096
    """The original context length, for yarn and llama3."""
    rotary_slow_turns: Annotated[pydantic.PositiveFloat, _NEEDS_RAMP] = 1.0
    """A channel that turns less often than this in that length is fully scaled."""
    rotary_fast_turns: Annotated[pydantic.PositiveFloat | None, _NEEDS_RAMP] = None
    """One that turns more often is not scaled. By default 32 under yarn, and 4 under llama3."""
    rotary_truncate: Annotated[bool, Needs("rotary_scaling", ("yarn",))] = True
    """Whether yarn's ramp between those two starts and ends at whole channels."""
    rotary_gain: Annotated[pydantic.PositiveFloat | None, _NEEDS_ROTARY] = None
    """Multiplies the channels that turn. By default 1, or under yarn 1 + 0.1 ln(factor)."""
    scale: pydantic.PositiveFloat | None = None
    """Multiplies the logits. By default one over the root of a head's channels."""
    bias: Literal["qkv", "all"] | None = None
    """Biases on the queries, keys and values, or on the output too."""
    gate: bool = False
    """Whether each channel of the heads' outputs is multiplied by a sigmoid of the input."""
    qk_clip: Annotated[pydantic.PositiveFloat | None, Affects.RECIPE] = None
    """QK-clip, for Muon: after a step, a head whose largest logit was above this is scaled down."""
    qk_norm: bool = False
    """Whether queries and keys are RMS-normalised, before they are rotated."""
    qk_norm_scope: Annotated[Literal["head", "all_heads"], Needs("qk_norm")] = "head"
    """Whether that norm is of each head apart, with one scale for all, or of all heads at once."""
    value_norm: bool = False
    """Whether each value head is RMS-normalised, with no learned scale."""
    keys_as_values: bool = False
    """Whether the keys' projection also gives the values, before the keys' norm and RoPE."""
    softcap: pydantic.PositiveFloat | None = None
    """A bound c on the logits, which become c · tanh(logit / c)."""
    sink: Literal["zero", "learned"] | None = None
    """One more logit, with no value, so that a head can attend to nothing: 0, or learned."""
    dropout: Annotated[Rate, Affects.RECIPE] = 0.0
    """Dropout on the attention weights."""
    mode: Annotated[Literal["auto", "dense", "blockwise", "fused"], Affects.METHOD] = "auto"
    """How global heads and `cross` compute. See docs/attention.md."""
    tile: Annotated[int, pydantic.Field(ge=2, le=4096), Affects.METHOD] = 128
    """How many queries and keys are scored at a time, in all but the dense and fused modes."""

    @pydantic.model_validator(mode="after")
    def _groups_are_even(self) -> Self:
        if self.num_kv_heads and self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"attention.num_kv_heads={self.num_kv_heads} does not divide "
                f"attention.num_heads={self.num_heads}."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.qk_clip and (self.qk_norm or self.softcap):
            raise ValueError("attention.qk_clip takes the place of qk_norm and softcap. Use one.")
        if self.keys_as_values and (self.qk_clip or self.value_size not in (None, self.key_size)):
            raise ValueError("attention.keys_as_values takes no qk_clip, and no other value_size.")
        if self.rotary_factor != 1 and not self.rotary_scaling:
            raise ValueError("attention.rotary_factor needs attention.rotary_scaling.")
        return self
