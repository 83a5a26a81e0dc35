"""The convolution module of the Conformer (Gulati et al., 2020)."""

from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import PositiveFloat

from moe_transformer.core.config import Affects, Count, Experiment, Needs, Rate, Section
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.kernels.convolution import convolve
from moe_transformer.layers.affine import Affine
from moe_transformer.layers.conv.convolution import Kernel
from moe_transformer.layers.conv.windows import Window
from moe_transformer.layers.layer import Layer, State, Stats
from moe_transformer.layers.norms import NormConfig

_SHARED = "in training, batch norm takes its statistics over the whole micro-batch"


@register.section("lconv")
class LConvConfig(Section):
    kernel: Kernel = 15
    """How many tokens the filter of each channel reads."""
    normalization: Literal["layer", "group", "batch"] = "layer"
    """After the filter: over a token's channels, over groups of them, or over real tokens."""
    groups: Annotated[Count, Needs("normalization", ("group",))] = 4
    """The groups of group norm."""
    momentum: Annotated[Rate, Needs("normalization", ("batch",))] = 0.99
    """The decay of batch norm's running statistics."""
    epsilon: PositiveFloat = 1e-6
    """Added to the variance after the filter."""
    dropout: Annotated[Rate, Affects.RECIPE] = 0.0
    """Dropout on the output, before the input is added."""


@register.layer("lconv")
class LConv(Layer):
    """Norm, a gated projection, a filter for each channel, norm, SiLU, a projection, a residual."""

    sections = (LConvConfig, NormConfig)
    residual = False

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.config = own = config[LConvConfig]
        self.window, self.block_sizes = Window(own.kernel), (own.kernel,)
        self.pre = config[NormConfig].build(width, rngs)
        self.value, self.gate = (Affine(rngs, width, width, ("width", "hidden")) for _ in range(2))
        self.taps = weight(rngs, (own.kernel, width), (None, "hidden"))
        self.out = Affine(rngs, width, width, ("hidden", "width"))
        if own.normalization == "group" and width % own.groups:
            raise UserError(f"lconv.groups={own.groups} does not divide the width, {width}.")
        options: Any = {"epsilon": own.epsilon, "use_fast_variance": False, "rngs": rngs}
        if own.normalization == "batch":
            self.batch_norm = nnx.BatchNorm(width, momentum=own.momentum, **options)
            self.breaks = dict.fromkeys(("causal", "batch_blind", "packing_blind"), _SHARED)
        else:
            groups = own.groups if own.normalization == "group" else 1
            self.norm = nnx.GroupNorm(width, groups, **options)

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        u = self.pre(x_BxLxD).astype(x_BxLxD.dtype)
        u = self.value(u) * jax.nn.sigmoid(self.gate(u))
        u, state = self.window.slide(
            lambda u, taps: convolve(u, self.taps[...], taps, "hidden"), u, context, state
        )
        u = self.out(jax.nn.silu(self._normed(u, context)).astype(x_BxLxD.dtype))
        return x_BxLxD + context.dropout(u, self.config.dropout), state, Stats()

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        return self.window.init_state(context, self.taps.shape[1], dtype)

    def _normed(self, u_BxLxD: Array, context: Context) -> Array:
        if self.config.normalization != "batch":
            return jax.vmap(self.norm)(u_BxLxD)  # Flax's first axis is the one that is kept apart.
        real_BxL = context.valid | ~context.valid.any()  # The mean of nothing is not a number.
        mask = jnp.broadcast_to(real_BxL[..., None], u_BxLxD.shape)
        return self.batch_norm(u_BxLxD, use_running_average=not context.train, mask=mask)
