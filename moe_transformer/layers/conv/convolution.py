"""Convolutions along a document: causal in a causal stack, and centred in any other."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Affects, Count, Experiment, Grows, Rate, Section
from moe_transformer.core.context import Context
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.kernels.convolution import convolve
from moe_transformer.kernels.linear import project
from moe_transformer.layers.conv.windows import Window
from moe_transformer.layers.layer import Layer, State, Stats
from moe_transformer.layers.norms import NormConfig

Kernel = Annotated[int, pydantic.Field(ge=1, le=2**12)]


@register.section("conv")
class ConvConfig(Section):
    kernel: Kernel = 3
    """How many tokens each output reads."""
    dilation: Kernel = 1
    """The distance from each of them to the next."""


@register.section("sepconv_ffn")
class SepConvFFNConfig(Section):
    hidden_size: Annotated[Count, Grows.WITH_WIDTH] = 512
    """The width between the two convolutions."""
    first_kernel: Kernel = 3
    """The tokens that the first convolution reads."""
    second_kernel: Kernel = 31
    """The tokens that the second reads."""
    dropout: Annotated[Rate, Affects.RECIPE] = 0.0
    """Dropout on the hidden units."""


@register.section("conv_block")
class ConvBlockConfig(Section):
    filter_size: Annotated[Count, Grows.WITH_WIDTH] = 512
    """The width of the first two convolutions' outputs."""
    small_kernel: Kernel = 3
    """The tokens that each of the two small convolutions reads."""
    large_kernel: Kernel = 15
    """The tokens that each of the two large ones reads."""
    dropout: Annotated[Rate, Affects.RECIPE] = 0.0
    """Dropout between the small kernels and the large ones."""


class Convolution(nnx.Module):
    """One convolution and its bias.

    A separable one filters each channel alone, and then mixes the channels (Chollet, 2017).
    """

    def __init__(
        self,
        widths: tuple[int, int],
        axes: tuple[str | None, str | None],
        rngs: nnx.Rngs,
        kernel: int,
        dilation: int = 1,
        *,
        separable: bool = True,
    ):
        self.width, self.window, self.separable = widths[0], Window(kernel, dilation), separable
        self.channels = "hidden" if axes[0] == "hidden" else None  # Activations keep their width.
        if separable:
            self.taps = weight(rngs, (kernel, self.width), (None, self.channels))
            self.pointwise = weight(rngs, widths, axes)
        else:
            self.taps = weight(rngs, (kernel, *widths), (None, *axes), fan_in=kernel * self.width)
        self.bias = nnx.Param(jnp.zeros(widths[1]))

    def __call__(self, x_BxLxI: Array, context: Context, state: State) -> tuple[Array, State]:
        y, state = self.window.slide(
            lambda x, taps: convolve(x, self.taps[...], taps, self.channels),
            x_BxLxI,
            context,
            state,
        )
        y = project(y, self.pointwise) if self.separable else y
        return y + self.bias[...].astype(y.dtype), state


class Convolutions(Layer):
    """Runs convolutions in order. A kind says what follows each one."""

    def chain(self, stages: Sequence[Convolution]) -> None:
        self.stages = nnx.List(stages)
        self.block_sizes = tuple(stage.window.reach + 1 for stage in stages)

    def after(self, stage: int, x: Array, context: Context) -> Array:
        return x

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        x, new_state = x_BxLxD, []
        for i, stage in enumerate(self.stages):
            x, inputs = stage(x, context, state and state[i])
            x = self.after(i, x, context)
            new_state.append(inputs)
        return x, state and new_state, Stats()

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        return [stage.window.init_state(context, stage.width, dtype) for stage in self.stages]


_OUT, _BACK = ("width", "hidden"), ("hidden", "width")


@register.layer("sepconv")
class SepConv(Convolutions):
    """A separable convolution: a filter for each channel, then a projection."""

    sections = (ConvConfig,)
    separable: ClassVar[bool] = True

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        taps = config[ConvConfig].kernel, config[ConvConfig].dilation
        self.chain([Convolution((width, width), _OUT, rngs, *taps, separable=self.separable)])


@register.layer("conv")
class Conv(SepConv):
    """A convolution over all channels, then ReLU."""

    separable = False

    def after(self, stage: int, x: Array, context: Context) -> Array:
        return jax.nn.relu(x)


@register.layer("sepconv_ffn")
class SepConvFFN(Convolutions):
    """A feed-forward network of two separable convolutions, with ReLU between."""

    sections = (SepConvFFNConfig,)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.config = own = config[SepConvFFNConfig]
        self.chain(
            [
                Convolution((width, own.hidden_size), _OUT, rngs, own.first_kernel),
                Convolution((own.hidden_size, width), _BACK, rngs, own.second_kernel),
            ]
        )

    def after(self, stage: int, x: Array, context: Context) -> Array:
        return x if stage else context.dropout(jax.nn.relu(x), self.config.dropout)


@register.layer("conv_block")
class ConvBlock(Convolutions):
    """Four separable convolutions, two small and two large (Kaiser et al., 2017)."""

    sections = (ConvBlockConfig, NormConfig)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.config = own = config[ConvBlockConfig]
        hidden = own.filter_size
        self.chain(
            [
                Convolution((width, hidden), _OUT, rngs, own.small_kernel),
                Convolution((hidden, hidden), _BACK, rngs, own.small_kernel),
                Convolution((hidden, width), _BACK, rngs, own.large_kernel),
                Convolution((width, width), _OUT, rngs, own.large_kernel, dilation=4),
            ]
        )
        self.norms = nnx.List(config[NormConfig].build(n, rngs) for n in (hidden, hidden, width))

    def after(self, stage: int, x: Array, context: Context) -> Array:
        if stage == len(self.norms):
            return x
        x = jax.nn.relu(self.norms[stage](x).astype(x.dtype))
        return context.dropout(x, self.config.dropout) if stage == 1 else x
