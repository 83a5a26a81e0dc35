"""A layer's declared FLOPs are those that a trace of it shows."""

from typing import Any

import jax

from moe_transformer.core.errors import UserError
from moe_transformer.experiments.checker.failures import Broken, case
from moe_transformer.experiments.checker.subject import Subject
from moe_transformer.layers import Layer
from moe_transformer.models.by_layer import layer_modules
from moe_transformer.models.size import declared_flops, undeclared_flops
from moe_transformer.models.stack import Stack
from moe_transformer.models.traced_flops import traced_flops

LENGTHS, TOLERANCE = (64, 512), 1.25


def flops(subject: Subject) -> str | None:
    """Each layer that wraps no others, at two lengths. A sparse kernel's work is only bounded."""
    modules = layer_modules(jax.eval_shape(lambda: subject.module))
    layers: dict[int, Any] = {}  # Stacked layers share one module.
    for path, stack in modules.items():
        for block in stack.blocks if isinstance(stack, Stack) else ():
            for name in block:
                layer = modules[f"{path}/{name}".lstrip("/")]
                layers.setdefault(id(layer), (name, layer, stack.width))
    remarks = set()
    for name, layer, width in layers.values():
        for length in () if layer.wraps else LENGTHS:
            with case(f"at length {length}"):
                remarks |= _compare(name, layer, width, subject.modes[0].causal, length)
    return ", ".join(sorted(remarks)) or None


def _compare(name: str, layer: Layer, width: int, causal: bool, length: int) -> set[str]:
    try:
        least, most = traced_flops(layer, width, length, causal=causal)
    except UserError as error:  # Such as a table of positions that is shorter.
        return {f"{name} is not traced at length {length} ({str(error).rstrip('.')})"}
    undeclared = undeclared_flops(layer, width, length)
    declared = declared_flops(layer, length) + undeclared
    if not least / TOLERANCE <= declared <= most * TOLERANCE:
        bound = f"at least {least:,.0f}" if declared < least else f"at most {most:,.0f}"
        raise Broken(
            f"the weights and mixing_flops of {name} declare {declared:,.0f} FLOPs a token, and "
            f"its trace has {bound}"
        )
    return {f"the mixing of {name} is counted from its trace"} if undeclared else set()
