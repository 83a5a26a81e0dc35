"""The dense feed-forward layer."""

import functools
from typing import Annotated, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from moe_transformer.core.config import (
    Affects,
    Count,
    Experiment,
    Grows,
    Needs,
    Rate,
    Section,
    section_name,
)
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.kernels.activations import (
    ACTIVATIONS,
    ClampedSwiGLU,
    Units,
    activate,
    activation_of,
)
from moe_transformer.kernels.chunks import in_chunks
from moe_transformer.kernels.linear import project
from moe_transformer.layers.layer import Layer, State, Stats


def _known_activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise ValueError(f"there is no such activation. {suggest(name, ACTIVATIONS)}")
    return name


Activation = Annotated[str, AfterValidator(_known_activation)]


class UnitsConfig(Section):
    """The hidden units of a dense layer or of an expert."""

    activation: Activation = "silu"
    """relu, relu2, gelu, gelu_tanh or silu."""
    gated: bool = True
    """Whether hidden = act(x @ w_gate) * (x @ w_in), as in SwiGLU, rather than act(x @ w_in)."""
    swiglu_limit: PositiveFloat | None = None
    """Makes them gpt-oss's clamped SwiGLU, with this bound on both products."""
    swiglu_alpha: Annotated[PositiveFloat, Needs("swiglu_limit")] = 1.702
    """The slope of that one's sigmoid."""

    @model_validator(mode="after")
    def _is_swiglu(self) -> Self:
        if self.swiglu_limit and not (self.gated and self.activation == "silu"):
            raise ValueError(f"{section_name(type(self))}.swiglu_limit needs gated silu units.")
        return self

    def units(self) -> Units:
        limit = self.swiglu_limit
        return ClampedSwiGLU(limit, self.swiglu_alpha) if limit else self.activation


@register.section("ffn")
class FFNConfig(UnitsConfig):
    hidden_size: Annotated[Count, Grows.WITH_WIDTH] = 512
    """The width between the two projections."""
    dropout: Annotated[Rate, Affects.RECIPE] = 0.0
    """Dropout on the hidden units."""
    blocks: Count = 1
    """Makes the projections block-diagonal, with this many blocks."""
    tasks: Annotated[int, Field(ge=1, le=256)] = 1
    """Gives each of this many tasks of a mixture its own projections."""
    chunks: Annotated[Count, Affects.METHOD] = 1
    """Holds the hidden units of only one of this many shares of the tokens at a time."""


@register.layer("ffn")
class FFN(Layer):
    """A feed-forward network with one hidden layer, plain or gated."""

    sections = (FFNConfig,)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.config = own = config[FFNConfig]
        if width % own.blocks or own.hidden_size % own.blocks:
            raise UserError(
                f"ffn.blocks={own.blocks} must divide both the width, {width}, and "
                f"ffn.hidden_size={own.hidden_size}."
            )
        self.task_limit = own.tasks if own.tasks > 1 else None
        copies = [count for count in (own.tasks, own.blocks) if count > 1]
        sizes = {"width": width // own.blocks, "hidden": own.hidden_size // own.blocks}

        def matrix(*axes: str) -> nnx.Param:
            shape = (*copies, *(sizes[axis] for axis in axes))
            return weight(rngs, shape, (*[None] * len(copies), *axes), active=1 / own.tasks)

        self.w_in, self.w_out = matrix("width", "hidden"), matrix("hidden", "width")
        if own.gated:
            self.w_gate = matrix("width", "hidden")

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        if self.config.tasks == 1:
            return self._network(x_BxLxD, context, None), state, Stats()
        tasks_BxL = 0 * context.segments if context.tasks is None else context.tasks
        y_BxLxD = jnp.zeros_like(x_BxLxD)
        for task in range(self.config.tasks):  # A batch has one task, so only one branch runs.
            own_BxL = (tasks_BxL == task) & context.valid
            network = functools.partial(self._network, context=context, task=task)
            found_BxLxD = jax.lax.cond(own_BxL.any(), network, jnp.zeros_like, x_BxLxD)
            y_BxLxD = jnp.where(own_BxL[..., None], found_BxLxD, y_BxLxD)
        return y_BxLxD, state, Stats()

    def hidden_units(self, x_BxLxD: Array, task: int | None = None) -> Array:
        first = (self.w_in, self.w_gate) if self.config.gated else (self.w_in,)
        products = [self._times(x_BxLxD, w, task) for w in first]
        return activate(activation_of(self.config.units()), products)

    def _network(self, x_BxLxD: Array, context: Context, task: int | None) -> Array:
        def chunk(number: Array, x_BxLxD: Array) -> Array:
            h_BxLxF = self.hidden_units(x_BxLxD, task)
            key = None if context.key is None else jax.random.fold_in(context.key, number)
            h_BxLxF = context.replace(key=key).dropout(h_BxLxF, self.config.dropout)
            return self._times(h_BxLxF, self.w_out, task)

        return in_chunks(chunk, self.config.chunks, x_BxLxD)

    def _times(self, a_BxLxI: Array, w: nnx.Param, task: int | None) -> Array:
        matrix, tokens, blocks = (
            w if task is None else w[task],
            a_BxLxI.shape[:2],
            self.config.blocks,
        )
        if blocks == 1:
            return project(a_BxLxI, matrix)
        return project(a_BxLxI.reshape(*tokens, blocks, 1, -1), matrix).reshape(*tokens, -1)
