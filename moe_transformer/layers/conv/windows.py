"""The tokens around a token, along a document or on the grid that it flattens.

R counts the axes, and W the taps.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from moe_transformer.core.context import Context
from moe_transformer.kernels.convolution import Taps
from moe_transformer.layers.layer import State


@dataclasses.dataclass(frozen=True)
class Window:
    """On each axis, it ends at the token in a causal stack, and is centred on it in any other."""

    kernel: int
    dilation: int = 1
    sides: tuple[int, ...] = ()
    """Those of the grid after the first, which is as long as the document needs."""
    behind: int | None = None
    """The taps before the token on each axis, if it is not to be centred."""

    @property
    def reach(self) -> int:
        """How far back the first tap of a causal window is."""
        return (self.kernel - 1) * self.dilation * int(self._strides().sum())

    def coordinates(self, positions_BxL: Array) -> Array:
        """[B, L, R]."""
        return positions_BxL[..., None] // self._strides() % self._limits()

    def init_state(self, context: Context, width: int, dtype: Any) -> State:
        """The inputs that the next token can reach."""
        return jnp.zeros((len(context.positions), self.reach, width), dtype)

    def slide(
        self, f: Callable[[Array, Taps], Array], x_BxLxI: Array, context: Context, state: State
    ) -> tuple[Array, State]:
        """Applies a kernel such as `convolve`."""
        rank, length = len(self.sides) + 1, x_BxLxI.shape[1]
        behind = (self.kernel - 1) // 2 if self.behind is None else self.behind
        behind = self.kernel - 1 if context.causal else behind
        steps_WxR = (np.indices((self.kernel,) * rank).reshape(rank, -1).T - behind) * self.dilation
        segments_BxL, positions_BxL, usable_WxBxL = context.segments, context.positions, None
        if state is not None:
            x_BxLxI = jnp.concatenate([state, x_BxLxI], 1)
            segments_BxL = jnp.ones(x_BxLxI.shape[:2], int)
            positions_BxL = jnp.pad(positions_BxL, ((0, 0), (self.reach, 0)))
            kept_BxS = context.valid.sum(1, keepdims=True) + jnp.arange(self.reach)
            state = jnp.take_along_axis(x_BxLxI, kept_BxS[..., None], 1)
        if self.sides:
            to_WxBxLxR = self.coordinates(positions_BxL) + steps_WxR[:, None, None]
            usable_WxBxL = ((to_WxBxLxR >= 0) & (to_WxBxLxR < self._limits())).all(-1)
        taps = Taps((steps_WxR @ self._strides()).tolist(), segments_BxL, usable_WxBxL)
        return f(x_BxLxI, taps)[:, -length:], state

    def _strides(self) -> np.ndarray:
        return np.array([math.prod(self.sides[axis:]) for axis in range(len(self.sides) + 1)])

    def _limits(self) -> np.ndarray:
        return np.array([2**31 - 1, *self.sides], np.int32)
