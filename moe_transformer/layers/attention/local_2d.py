"""Attention within blocks of an image (Parmar et al., 2018)."""

import itertools
import math
from typing import Annotated

import jax.numpy as jnp
import numpy as np
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.context import Context
from moe_transformer.core.registry import register
from moe_transformer.kernels.attention import Attended
from moe_transformer.layers.attention.by_group import GroupAttention
from moe_transformer.layers.attention.settings import AttentionConfig
from moe_transformer.layers.layer import State

Side = Annotated[int, pydantic.Field(ge=1, le=2**15)]
Margin = Annotated[int, pydantic.Field(ge=0, le=2**15)]
MAX_NEIGHBOURS = 4


@register.section("local_2d")
class Local2DConfig(Section):
    block_height: Side = 8
    """Rows of a block."""
    block_width: Side = 8
    """Columns of a block. Each channel of a pixel is a column."""
    flange_height: Margin = 4
    """Further rows that a block sees above it and, unless the stack is causal, below it."""
    flange_width: Margin = 4
    """Further columns that it sees on each side."""
    image_width: Side = 32
    """Columns of a document that comes with no image shape."""

    @pydantic.model_validator(mode="after")
    def _flanges_are_near(self) -> "Local2DConfig":
        if max(self.neighbours) > MAX_NEIGHBOURS:
            raise ValueError(f"a flange of local_2d may be at most {MAX_NEIGHBOURS} blocks deep.")
        return self

    @property
    def neighbours(self) -> tuple[int, int]:
        """How many blocks away a flange reaches, in rows and in columns."""
        return -(-self.flange_height // self.block_height), -(
            -self.flange_width // self.block_width
        )

    def pixels(self, positions: Array, height: int | None, width: int) -> tuple[Array, Array]:
        """The row and column of each position, when an image is read block by block."""
        band, rest = jnp.divmod(positions, self.block_height * width)
        top = band * self.block_height
        rows = jnp.clip(height - top, 1, self.block_height) if height else self.block_height
        block, rest = jnp.divmod(rest, rows * self.block_width)
        left = block * self.block_width
        down, across = jnp.divmod(rest, jnp.clip(width - left, 1, self.block_width))
        return top + down, left + across


@register.layer("local_2d")
class Local2D(GroupAttention):
    """Each pixel attends to its block and the flanges around it. Tokens come in block order."""

    sections = (Local2DConfig, AttentionConfig)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        super().__init__(config, width, rngs)
        self.local = local = config[Local2DConfig]
        self.block_sizes += tuple(
            local.block_height * w for w in (local.block_width, local.image_width)
        )
        self.memberships = len(self._offsets(causal=True))

    def attend(
        self, q_BxLxHxC: Array, k_BxLxGxC: Array, v_BxLxGxC: Array, context: Context, state: State
    ) -> tuple[Attended, State]:
        """A block is a group, which a key joins if it is in that block or in its flanges."""
        local, (height, width) = self.local, self._image(context)
        row, column = (a[..., None, None] for a in local.pixels(context.positions, height, width))
        down_M, across_M = jnp.array(self._offsets(context.causal)).T

        def reaches(pixel: Array, offsets_M: Array, size: int, flange: int) -> tuple[Array, Array]:
            block = pixel // size + offsets_M
            near = (block * size - flange <= pixel) & (pixel < (block + 1) * size + flange)
            return block, near & (block >= 0)

        i, near_row = reaches(row, down_M, local.block_height, local.flange_height)
        j, near_column = reaches(column, across_M, local.block_width, local.flange_width)
        columns = -(-width // local.block_width)
        key_groups = jnp.where(near_row & near_column & (j < columns), i * columns + j, -1)
        own = row // local.block_height * columns + column // local.block_width
        groups = own.repeat(self.heads, 2), key_groups.repeat(self.kv_heads, 2)
        return self.attend_in_groups(q_BxLxHxC, k_BxLxGxC, v_BxLxGxC, *groups, context, state)

    @classmethod
    def image_order(cls, config: Experiment, height: int, width: int) -> np.ndarray:
        local, (row, column) = config[Local2DConfig], np.divmod(np.arange(height * width), width)
        return np.lexsort((column // local.block_width, row // local.block_height))

    def keys_seen(self, length: int) -> float:
        local = self.local
        rows = local.block_height + local.flange_height
        return min(length, rows * (local.block_width + 2 * local.flange_width))

    def _offsets(self, causal: bool) -> list[tuple[int, int]]:
        """From a key's block to those that may see it. In a causal stack they come later."""
        offsets = itertools.product(*(range(-n, n + 1) for n in self.local.neighbours))
        return [(i, j) for i, j in offsets if (i, j) >= (0, 0) or not causal]

    def _image(self, context: Context) -> tuple[int | None, int]:
        shape = context.image_shape
        if not shape:
            return None, self.local.image_width
        return (shape[0] if shape[0] > 0 else None), math.prod(shape[1:])

    def _group_count(self, slots: int, context: Context) -> int:
        local, (_, width) = self.local, self._image(context)
        bands = -(-slots // (local.block_height * width)) + local.neighbours[0]
        return bands * -(-width // local.block_width)
