"""Convolution and pooling on the image or volume that a document flattens row by row."""

import dataclasses
import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.kernels.convolution import Taps, convolve, max_pool, mean_pool
from moe_transformer.layers.conv.windows import Window
from moe_transformer.layers.layer import Layer, State, Stats
from moe_transformer.layers.moe.compaction import init_chosen, run_chosen

Small = Annotated[int, pydantic.Field(ge=1, le=16)]
Side = Annotated[int, pydantic.Field(ge=1, le=2**12)]
_POOLS = {"max": max_pool, "mean": mean_pool}
_ANY = -1
"""In an `image_shape`, a first side that is as long as the document needs."""


@register.section("grid")
class GridConfig(Section):
    kernel: Small = 3
    """The side of a window."""
    dilation: Small = 1
    """The distance from each tap to the next."""
    pool: Literal["max", "mean"] = "max"
    """What a pooling layer takes."""
    width: Side = 16
    """The tokens in a row, where a document is not an image."""
    height: Side = 16
    """The rows in a plane of a volume, where a document is not an image."""


@register.section("coarse")
class CoarseConfig(Section):
    stride: Annotated[int, pydantic.Field(ge=2, le=16)] = 2
    """By how much each side shrinks."""
    down: Literal["conv", "max", "mean"] = "conv"
    """A strided convolution, or pooling over a window as wide as the stride."""


class GridLayer(Layer):
    sections: ClassVar[tuple[type[Section], ...]] = (GridConfig,)
    rank: ClassVar[int] = 2

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.grid, self.width = config[GridConfig], width
        self.sides = (self.grid.height, self.grid.width)[1 - self.rank :]
        self.block_sizes = (self.grid.width, math.prod(self.sides))

    def window(self, context: Context) -> Window:
        sides, shape = self.sides, context.image_shape
        if shape:
            if len(shape) < self.rank:
                raise UserError(f"a 3D layer needs a volume, and this grid has {len(shape)} axes.")
            sides = (*shape[1 : self.rank - 1], math.prod(shape[self.rank - 1 :]))
        return Window(self.grid.kernel, self.grid.dilation, sides)

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        return self.window(context).init_state(context, self.width, dtype)

    @classmethod
    def image_order(cls, config: Experiment, height: int, width: int) -> np.ndarray:
        return np.arange(height * width)


class Filter(nnx.Module):
    """A convolution over all channels, and its bias."""

    def __init__(self, taps: int, width: int, rngs: nnx.Rngs):
        shape, axes = (taps, width, width), (None, "width", "hidden")
        self.taps = weight(rngs, shape, axes, fan_in=taps * width)
        self.bias = nnx.Param(jnp.zeros(width))

    def __call__(self, x_BxLxD: Array, taps: Taps) -> Array:
        return convolve(x_BxLxD, self.taps[...], taps) + self.bias[...].astype(x_BxLxD.dtype)


@register.layer("conv2d")
class Conv2D(GridLayer):
    """A convolution over an image, then ReLU."""

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        super().__init__(config, width, rngs)
        self.filter = Filter(self.grid.kernel**self.rank, width, rngs)

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        y_BxLxD, state = self.window(context).slide(self.filter, x_BxLxD, context, state)
        return jax.nn.relu(y_BxLxD), state, Stats()


@register.layer("pool2d")
class Pool2D(GridLayer):
    """The largest or the mean value in the window around each token of an image."""

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        return *self.window(context).slide(_POOLS[self.grid.pool], x_BxLxD, context, state), Stats()


@register.layer("coarse2d")
class Coarse2D(GridLayer):
    """Shrinks an image, runs the layers that it wraps, and grows it by a transposed convolution."""

    sections = (CoarseConfig, GridConfig)
    wraps = True

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        super().__init__(config, width, rngs)
        self.config = own = config[CoarseConfig]
        if self.grid.kernel < own.stride or self.grid.dilation > 1:
            raise UserError(
                f"at coarse.stride={own.stride}, grid.kernel must be {own.stride} or more and "
                "grid.dilation 1, or some tokens would get no output."
            )
        self.ahead = max(self.grid.kernel // 2, own.stride - 1)  # A window covers its own cell.
        self.inner_share = own.stride**-self.rank
        self.up = Filter(self.grid.kernel**self.rank, width, rngs)
        if own.down == "conv":
            self.down = Filter(self.grid.kernel**self.rank, width, rngs)

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        window, (shrink, first) = self.window(context), self._down(context)
        before, within, after = state or (None, None, None)
        x_BxLxD, before = first.slide(shrink, x_BxLxD, context, before)

        places_BxLxR = window.coordinates(context.positions)
        kept_BxL = (places_BxLxR % self.config.stride == 0).all(-1) & context.valid
        coarse, capacity = self._coarse(context), x_BxLxD.shape[1]
        if state is None and capacity == math.prod(context.image_shape or [_ANY]):
            capacity = math.prod(coarse.image_shape or ())  # Each row is one image.
        coarse = coarse.replace(coordinates=places_BxLxR // self.config.stride)
        x_BxLxD, within, stats = run_chosen(self.inner, x_BxLxD, kept_BxL, capacity, coarse, within)

        # A transposed convolution is a convolution of the coarse values with zeros between them.
        mirrored = dataclasses.replace(window, behind=self.ahead)
        y_BxLxD, after = mirrored.slide(self.up, x_BxLxD, context, after)
        return y_BxLxD, state and (before, within, after), stats

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        return (
            self._down(context)[1].init_state(context, self.width, dtype),
            init_chosen(self.inner, self._coarse(context), max_length, dtype),
            super().init_state(context, max_length, dtype),
        )

    def _down(self, context: Context) -> tuple[Callable[[Array, Taps], Array], Window]:
        window = self.window(context)
        if self.config.down == "conv":
            return self.down, dataclasses.replace(window, behind=window.kernel - 1 - self.ahead)
        return _POOLS[self.config.down], dataclasses.replace(
            window, kernel=self.config.stride, behind=0
        )

    def _coarse(self, context: Context) -> Context:
        first = (context.image_shape or [_ANY])[0]
        sides = first, *self.window(context).sides
        shape = tuple(n if n == _ANY else math.ceil(n / self.config.stride) for n in sides)
        return context.replace(image_shape=shape)


@register.layer("conv3d")
class Conv3D(Conv2D):
    """A convolution over a volume, then ReLU."""

    rank = 3


@register.layer("pool3d")
class Pool3D(Pool2D):
    """The largest or the mean value in the window around each token of a volume."""

    rank = 3


@register.layer("coarse3d")
class Coarse3D(Coarse2D):
    """Shrinks a volume, runs the layers that it wraps, and grows it by a transposed convolution."""

    rank = 3
