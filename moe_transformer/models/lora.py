"""LoRA: which matrices get adapters."""

import re
from typing import Annotated

import pydantic
from flax import nnx

from moe_transformer.core.config import Experiment, Needs, Section, section_name
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.parameters import Adapted, WeightParam, path_of, variables
from moe_transformer.core.registry import register


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(re.sub(r"\s*,\s*(?![^{]*})", "|", text.strip(" ,")))
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}.") from None


_Patterns = Annotated[str, pydantic.AfterValidator(lambda text: _pattern(text) and text)]


@register.section("lora")
class LoRAConfig(Section):
    rank: Annotated[int, pydantic.Field(ge=0, le=2**16)] = 0
    """That of the adapters, which are then all that trains, unless a rule thaws more. 0 is none."""
    alpha: Annotated[pydantic.PositiveFloat | None, Needs("rank")] = None
    """An adapter is multiplied by alpha / rank. By default it is the rank."""
    targets: Annotated[_Patterns, Needs("rank")] = r"^(en|de)coder/.*/w_(?!logits|shared_gate)\w+$"
    """Patterns on the matrices' paths, between commas. By default the layers', but not routers'."""

    @property
    def scale(self) -> float:
        return self.rank and (self.alpha or self.rank) / self.rank


def without_adapters(config: Experiment) -> Experiment:
    name = section_name(LoRAConfig)
    return config.override({f"{name}.rank": 0}) if config[LoRAConfig].rank else config


def add_adapters(model: nnx.Module, config: Experiment, rngs: nnx.Rngs) -> None:
    if not (own := config[LoRAConfig]).rank:
        return
    found = [
        (module, name, w)
        for keys, module in list(nnx.iter_modules(model))
        for name, w in vars(module).items()
        if isinstance(w, WeightParam) and _pattern(own.targets).search(path_of((*keys, name)))
    ]
    if not found:
        hint = suggest(own.targets, variables(model, WeightParam))
        raise UserError(f"lora.targets={own.targets} matches no matrix. {hint}")
    for module, name, w in found:
        setattr(module, name, Adapted(w, own.rank, own.scale, rngs))
