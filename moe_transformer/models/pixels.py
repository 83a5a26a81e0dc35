"""The modality of images: intensities in and out, and features for an encoder."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.core.config import Count, Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.registry import register
from moe_transformer.core.tasks import PIXEL_START
from moe_transformer.models.embedding import Embedding
from moe_transformer.models.model import grid_order
from moe_transformer.models.settings import ModelConfig


@register.section("image_input")
class ImageInputConfig(Section):
    channels: tuple[Count, ...] = (64,)
    """The widths of the convolutions before the last one, which gives the model's width."""
    kernel: Count = 3
    """The side of each convolution."""
    stride: Count = 2
    """By how much each shrinks the image's sides."""


@dataclasses.dataclass(unsafe_hash=True, init=False)
class Grid:
    """The order in which a stack reads a grid. Each channel of a pixel is a column."""

    shape: tuple[int, ...]
    order: tuple[int, ...]

    def __init__(self, config: Experiment, layers: str, shape: tuple[int, ...]):
        self.shape = shape
        self.order = tuple(grid_order(config, layers, shape[0], math.prod(shape[1:])).tolist())

    def at(self, positions_BxL: Array) -> dict[str, Any]:
        """The fields of a context that place these positions in the grid."""
        places_LxR = np.stack(np.divmod(self.order, math.prod(self.shape[1:])), -1)
        return {"image_shape": self.shape, "coordinates": jnp.array(places_LxR)[positions_BxL]}


class Pixels(nnx.Module):
    """An intensity is a symbol of its own for each channel that can follow it."""

    def __init__(self, config: Experiment, shape: tuple[int, ...], rngs: nnx.Rngs):
        self.grid = Grid(config, config.model.layers, shape)
        self.symbols = Embedding(
            config[ModelConfig], (PIXEL_START + 1) * shape[2], rngs, outputs=PIXEL_START
        )

    def embed(self, tokens_BxL: Array, context: Context) -> Array:
        assert context.coordinates is not None
        channels_BxL = context.coordinates[..., 1] % self.grid.shape[2]
        return self.symbols.embed(tokens_BxL + (PIXEL_START + 1) * channels_BxL)

    def logits(self, x_BxLxD: Array) -> Array:
        return self.symbols.logits(x_BxLxD)


class ImageInput(nnx.Module):
    """Strided convolutions with ReLU between, from an image to a smaller grid of vectors."""

    def __init__(self, config: Experiment, shape: tuple[int, ...], rngs: nnx.Rngs):
        model, own = config[ModelConfig], config[ImageInputConfig]
        widths, self.dtype = (shape[2], *own.channels, model.hidden_size), model.dtype
        self.convolutions = nnx.List(
            nnx.Conv(
                fan_in,
                fan_out,
                (own.kernel, own.kernel),
                own.stride,
                kernel_init=nnx.initializers.he_normal(),
                dtype=model.dtype,
                rngs=rngs,
            )
            for fan_in, fan_out in itertools.pairwise(widths)
        )
        shrinks = (own.stride**depth for depth in range(1, len(widths)))
        sides = [(-(-shape[0] // shrink), -(-shape[1] // shrink)) for shrink in shrinks]
        self.positions = tuple(map(math.prod, sides))
        """Of each convolution's output."""
        self.grid = Grid(config, str(model.encoder_layers), sides[-1])

    def __call__(self, images_BxHxWxC: Array) -> Array:
        x = (jnp.asarray(images_BxHxWxC) / 64 - 2).astype(self.dtype)
        for i, convolution in enumerate(self.convolutions):
            x = convolution(jax.nn.relu(x) if i else x)
        return x.reshape(len(x), -1, x.shape[-1])[:, np.array(self.grid.order)]
