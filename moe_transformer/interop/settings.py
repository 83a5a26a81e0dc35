"""What conversions need to know of settings: which decide outputs, and how layers are written."""

from collections.abc import Sequence
from typing import Any

from moe_transformer.core.config import Affects, affects
from moe_transformer.models.layer_string import Blocks, LayerSpec
from moe_transformer.models.stacking import find_repeats


def decides_outputs(key: str) -> bool:
    """Whether a setting can change what given weights compute in evaluation. A new one can."""
    return affects(key) in (Affects.OUTPUTS, Affects.TOKENIZER)


def layer_text(blocks: Sequence[str]) -> str:
    """The layer string of these blocks, with what repeats written once."""
    items = []
    for run in find_repeats(blocks, least=2):
        group = ",".join(blocks[i] for i in run[0])
        items.append(f"({group})*{len(run)}" if len(run) > 1 else group)
    return ",".join(items)


def spell_layers(blocks: Blocks) -> str:
    """The inverse of `layer_string.parse`."""
    return layer_text(["+".join(map(_spell_layer, specs)) for specs in blocks])


def _spell_layer(spec: LayerSpec) -> str:
    settings = ",".join(f"{key}={value}" for key, value in spec.settings)
    brackets = f"[{settings}]" if settings else ""
    return spec.name + brackets + (f"({spell_layers(spec.inner)})" if spec.inner else "")


def shown(value: Any) -> str:
    """A setting's value as `--set` reads it."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value) or "none"
