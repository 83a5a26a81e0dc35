"""What a kind of Hugging Face model is to us. Import and export both read it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One of a layer's tensors, and the arrays of ours that it holds."""

    name: str
    """After `model.layers.N.`. With `{expert}` in it, each expert has one."""
    arrays: str
    """A kind of layer and paths within it, as in `moe: w_gate w_in`. They lie side by side along
    their last axis. Every kind of attention is `attention`."""
    groups: Callable[[Any], int] = lambda layer: 1
    """Into how many pieces each array is cut, which then take turns: by head, say."""
    transposed: bool = True
    """Whether a matrix is `[out, in]`, as torch's are."""
    depthwise: bool = False
    """Whether it has a middle axis of 1, as a depthwise convolution's taps do."""
    renamed: bool = False
    """Whether transformers gives it another name as it loads. peft goes by that one."""
    unit_axes: tuple[int, ...] = ()
    """Where else it has axes of 1 that our array lacks."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architecture: str
    defaults: Mapping[str, Any]
    """Each key that its config.json may set, with the value that transformers gives if not."""
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Its own key for a field of `Shape`, where that differs."""
    implied: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The fields of `Shape` for which it has no key."""
    keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Keys that `Shape` lacks, each with the setting of ours that it is."""
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Settings of ours that all its models have."""
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Keys that are implemented for one value only. An export states them."""
    fixed_by_layer: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Likewise for keys that list a value for each block."""
    ignored: Collection[str] = ()
    """Keys that change no output."""
    layer_type: Callable[[Any, int], str] = lambda shape, index: "sliding_attention"
    """Of each block, if `layer_types` does not say. With no window, sliding is full attention."""
    last_layers: Sequence[str] = ()
    """Layers of ours that end each block, after its mixer and its feed-forward layer."""
    norms: Sequence[Mapping[str, str]] = (
        {"pre": "input_layernorm"},
        {"pre": "post_attention_layernorm"},
    )
    """Its names for the norms before and after a block's mixer, and then its feed-forward layer."""
    tensors: Sequence[Tensor] = ()
    """Those that Llama and Qwen3-MoE name otherwise, or lack. The first for an array is written,
    and any is read."""

    def but(self, **changes: Any) -> Self:
        """A copy. A mapping is merged into the old one, where `...` removes a key."""
        for name, new in changes.items():
            if isinstance(new, Mapping):
                merged = {**getattr(self, name), **new}
                changes[name] = {key: value for key, value in merged.items() if value is not ...}
        return dataclasses.replace(self, **changes)
