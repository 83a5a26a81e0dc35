"""What a layer string asks for: each layer's class and settings, and what it declares."""

from collections.abc import Iterator, Mapping

from flax import nnx

from moe_transformer.core.config import Experiment, Section, section_name
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.registry import register
from moe_transformer.layers import Layer
from moe_transformer.layers.norms import NormConfig
from moe_transformer.models.layer_string import Blocks, LayerSpec
from moe_transformer.models.settings import ModelConfig
from moe_transformer.routing import Router


def stack_sections(config: Experiment, blocks: Blocks) -> Iterator[type[Section]]:
    """Every section that a stack of these blocks reads."""
    yield NormConfig
    yield from register.residual[config[ModelConfig].residual].sections
    for kind, settings in layer_kinds(config, blocks):
        yield from kind.sections_used(settings)


def layer_kinds(config: Experiment, blocks: Blocks) -> Iterator[tuple[type[Layer], Experiment]]:
    """Each distinct layer's class and config, those inside others too."""
    for spec in {spec: None for specs in blocks for spec in specs}:
        yield register.layer[spec.name], layer_config(spec, config)
        yield from layer_kinds(config, spec.inner)


def declared_breaks(module: nnx.Module) -> Iterator[tuple[str, str, str]]:
    """The class's name, the promise and the reason, for the `breaks` of every part of `module`."""
    for _, part in nnx.iter_graph(module):
        if isinstance(part, Layer | Router):
            owner = type(part).__name__
            if not isinstance(part.breaks, Mapping):
                raise UserError(f'{owner}.breaks must be a mapping, as in {{"causal": "why"}}.')
            for promise, reason in part.breaks.items():
                yield owner, promise, str(reason)


def require_causal(stack: Layer) -> None:
    for owner, promise, reason in declared_breaks(stack):
        if promise == "causal":
            raise UserError(
                f"{owner} lets later tokens change earlier outputs ({reason.rstrip('.')}), and "
                "this stack is causal. Set model.allow_noncausal=true to use it anyway."
            )


def layer_config(spec: LayerSpec, config: Experiment) -> Experiment:
    """`config` with the settings in the layer's brackets. A bare key means its first section's."""
    kind = register.layer[spec.name]
    pending = dict(spec.settings)
    # One setting can bring in the section of the next, as in moe[router=top_k,normalize=false].
    while pending:
        full_keys = {}
        for section in reversed(kind.sections_used(config)):
            name = section_name(section)
            for field in section.model_fields:
                full_keys[field] = full_keys[f"{name}.{field}"] = f"{name}.{field}"
        found = {
            full + key.removeprefix(short): pending.pop(key)
            for short, full in full_keys.items()
            for key in list(pending)
            if f"{key}.".startswith(f"{short}.")
        }
        if not found:
            key = next(iter(pending))
            bare = [short for short in full_keys if "." not in short]
            raise UserError(f"the layer {spec.name} has no setting {key}. {suggest(key, bare)}")
        config = config.override(found)
    return config
