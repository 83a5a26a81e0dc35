"""The settings that all model bodies share."""

from typing import Annotated, Literal, Self

import pydantic

from moe_transformer.core.config import Affects, Count, Grows, Needs, Rate, Section, name_in
from moe_transformer.core.registry import register
from moe_transformer.models import layer_string


def _parses(text: str) -> str:
    layer_string.parse(text)
    return text


def _steps_from(letters: str) -> pydantic.AfterValidator:
    def check(steps: str) -> str:
        if steps.lower() == "none":
            return ""
        if not set(steps) <= set(letters) or len(set(steps)) < len(steps):
            raise ValueError(f"use the letters {', '.join(letters)}, each at most once, or none.")
        return steps

    return pydantic.AfterValidator(check)


LayerString = Annotated[str, pydantic.AfterValidator(_parses)]


@register.section("model")
class ModelConfig(Section):
    name: Annotated[str, name_in(register.model)] = "attention_lm_moe"
    """The body. See `moe list models`."""
    layers: LayerString = "global,ffn,global,moe"
    """The layer string: the decoder's, where there are two stacks."""
    encoder_layers: LayerString | None = None
    """The encoder's layer string, in a body that has one."""
    hidden_size: Annotated[Count, Grows.WITH_WIDTH] = 128
    """The width of the residual stream."""
    residual: Annotated[str, name_in(register.residual)] = "add"
    """The rule by which blocks read and write that stream. See `moe list residuals`."""
    preprocess: Annotated[str, _steps_from("nd")] = "n"
    """Steps before each layer, and once more after the last: n normalises, d drops out."""
    postprocess: Annotated[str, _steps_from("dan")] = "da"
    """Steps after each layer: those of `preprocess`, and a to add the layer's input."""
    dropout: Annotated[Rate, Affects.RECIPE] = 0.0
    """The rate of each d step, and of dropout on the embeddings."""
    allow_noncausal: Annotated[bool, Affects.RECIPE] = False
    """Whether a causal stack accepts a layer or router that declares that it sees later tokens."""
    tie_embeddings: bool = True
    """Whether the output projection is the embedding table."""
    scale_embeddings: bool = True
    """Whether embeddings are multiplied by the square root of the width."""
    embedding_multiplier: pydantic.PositiveFloat = 1.0
    """Multiplies the embeddings, besides that."""
    residual_multiplier: pydantic.PositiveFloat = 1.0
    """Multiplies a layer's output, in the step that adds its input."""
    logit_multiplier: pydantic.PositiveFloat = 1.0
    """Multiplies the output logits."""
    softcap: pydantic.PositiveFloat | None = None
    """Bounds the output logits, as softcap · tanh(logits / softcap)."""
    parametrization: Literal["standard", "mup", "unit"] = "standard"
    """Under mup, a rate that was tuned at one width suits a wider model. unit is mup with every
    matrix stored at a variance of 1."""
    base_width: Annotated[Count, Needs("parametrization", ("mup", "unit"))] = 128
    """The fan-in up to which mup leaves a matrix's rate alone."""
    dtype: Annotated[Literal["float32", "bfloat16"], Affects.RECIPE] = "float32"
    """The dtype of activations and matmuls. Weights, routing, softmaxes and losses are float32."""
    remat: Annotated[Literal["none", "dots", "full"], Affects.METHOD] = "none"
    """Activation checkpointing. A layer computes again in the backward pass: nothing, all but its
    dense projections, or everything."""
    scan_repeats: Annotated[int, pydantic.Field(ge=2), Affects.METHOD] = 5
    """A group of layers that is repeated at least this often is stacked, and run as a loop."""
    output_chunks: Annotated[Count, Affects.METHOD] = 1
    """A loss holds the logits of only one of this many shares of the tokens at a time."""

    @pydantic.model_validator(mode="after")
    def _embeddings_keep_their_scale(self) -> Self:
        if self.parametrization != "standard" and not self.scale_embeddings:
            raise ValueError(f"{self.parametrization} needs model.scale_embeddings=true.")
        return self

    @pydantic.model_validator(mode="after")
    def _the_stream_is_written_last(self) -> Self:
        if self.residual != "add" and "a" in self.postprocess[:-1]:
            raise ValueError(
                f"model.residual={self.residual} needs the step a to come last in "
                f"model.postprocess, which is {self.postprocess}."
            )
        return self

    @property
    def table_scale(self) -> float:
        """The multiplier of the logits, and of the rate of the tables that give and read ids."""
        is_standard = self.parametrization == "standard"
        return 1 if is_standard else min(1, self.base_width / self.hidden_size) ** 0.5
