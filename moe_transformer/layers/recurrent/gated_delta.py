"""Gated DeltaNet (Yang et al., 2024), in the form that Qwen3-Next has."""

from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from flax import nnx
from jax import Array

from moe_transformer.core.config import Affects, Count, Experiment, Grows, Section, section_name
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import weight
from moe_transformer.core.registry import register
from moe_transformer.kernels import ACTIVATIONS
from moe_transformer.kernels.convolution import convolve
from moe_transformer.kernels.delta_rule import delta_rule
from moe_transformer.kernels.linear import project
from moe_transformer.layers.conv.windows import Window
from moe_transformer.layers.ffn import Activation
from moe_transformer.layers.layer import Layer, State, Stats
from moe_transformer.layers.norms import NormConfig


@register.section("gated_delta")
class GatedDeltaConfig(Section):
    num_heads: Annotated[Count, Grows.AS_HEADS] = 4
    """Value heads, each of which has a state."""
    num_key_heads: Annotated[Count | None, Grows.AS_GROUPS] = None
    """Query and key heads, each shared by a group of value heads. By default one for each."""
    key_size: Count | None = None
    """Channels of a query or key head. By default the model's width over `num_heads`."""
    value_size: Count | None = None
    """Channels of a value head. By default `key_size`."""
    kernel: Annotated[int, pydantic.Field(ge=1, le=64)] = 4
    """Taps of the short convolution on the queries, keys and values."""
    activation: Activation = "silu"
    """What follows that convolution."""
    chunk: Annotated[int, pydantic.Field(ge=1, le=1024), Affects.METHOD] = 64
    """How many tokens are worked on in parallel, where the native CPU kernel does not run."""

    def spelled_out(self, width: int) -> dict[str, Any]:
        size = self.key_size or max(width // self.num_heads, 1)
        sizes = {"key_size": size, "value_size": self.value_size or size}
        return sizes | {"num_key_heads": self.num_key_heads or self.num_heads}


@register.layer("gated_delta")
class GatedDelta(Layer):
    """Linear attention by the gated delta rule: a state of constant size, read left to right."""

    sections: ClassVar[tuple[type[Section], ...]] = (GatedDeltaConfig,)
    _section: ClassVar[type[GatedDeltaConfig]] = GatedDeltaConfig

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.config = own = config[self._section]
        self.key_size, self.value_size, self.key_heads = own.spelled_out(width).values()
        if own.num_heads % self.key_heads:
            name = section_name(type(own))
            raise UserError(
                f"{name}.num_key_heads={self.key_heads} does not divide "
                f"{name}.num_heads={own.num_heads}."
            )
        self.window, self.block_sizes = Window(own.kernel, behind=own.kernel - 1), (own.chunk,)
        keys, values = self.key_heads * self.key_size, own.num_heads * self.value_size
        self.w_q, self.w_k, self.w_v = (
            weight(rngs, (width, size), ("width", "heads")) for size in (keys, keys, values)
        )
        self.q_taps, self.k_taps, self.v_taps = (
            weight(rngs, (own.kernel, size), (None, "heads")) for size in (keys, keys, values)
        )
        self.w_beta = weight(rngs, (width, own.num_heads), ("width", None))
        self.log_rate = nnx.Param(jnp.zeros(own.num_heads))
        # The heads start out remembering from about 1,000 tokens to about 10.
        self._add_gates(width, jnp.log(jnp.expm1(np.geomspace(1e-3, 0.1, own.num_heads))), rngs)
        self.norm = NormConfig(epsilon=config[NormConfig].epsilon).build(self.value_size, rngs)
        self.w_o = weight(rngs, (values, width), ("heads", "width"))

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        heads, real_BxLx1 = self.config.num_heads, context.valid[..., None]
        x_BxLxD = jnp.where(real_BxLx1, x_BxLxD, 0)
        memory, *recent = state or (self._empty_memory(len(x_BxLxD)), None, None, None)
        q, recent[0] = self._convolved(x_BxLxD, self.w_q, self.q_taps, context, recent[0])
        k, recent[1] = self._convolved(x_BxLxD, self.w_k, self.k_taps, context, recent[1])
        v, recent[2] = self._convolved(x_BxLxD, self.w_v, self.v_taps, context, recent[2])
        q, k = self._unit(q) * self.key_size**-0.5, self._unit(k)
        v = v.reshape(*v.shape[:2], heads, -1)
        beta_BxLxH = jax.nn.sigmoid(project(x_BxLxD, self.w_beta, dtype=jnp.float32))
        steps_BxLxHxN = jax.nn.softplus(self._steps(x_BxLxD)).reshape(*beta_BxLxH.shape, -1)
        log_decay_BxLxHxN = -jnp.exp(self.log_rate[...])[:, None] * steps_BxLxHxN
        starts_BxLxH = (context.positions == 0)[..., None].repeat(heads, -1)
        parts = beta_BxLxH[..., None], log_decay_BxLxHxN, starts_BxLxH[..., None]
        controls = jnp.concatenate(parts, -1) * real_BxLx1[..., None]
        y, memory = delta_rule(q, k, v, controls, memory, chunk=self.config.chunk)
        y = self.norm(y).reshape(*y.shape[:2], -1) * self._gate(x_BxLxD)
        return project(y.astype(x_BxLxD.dtype), self.w_o), state and (memory, *recent), Stats()

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        """Each head's memory in float32, and the last inputs of the three convolutions."""
        widths = (taps.shape[-1] for taps in (self.q_taps, self.k_taps, self.v_taps))
        recent = (self.window.init_state(context, width, dtype) for width in widths)
        return self._empty_memory(len(context.positions)), *recent

    def mixing_flops(self, length: int) -> float:
        """Those of the recurrence: a head reads its memory twice, and writes it once."""
        return 6 * self.config.num_heads * self.key_size * self.value_size

    def _add_gates(self, width: int, steps_H: Array, rngs: nnx.Rngs) -> None:
        """Makes the weights of `_steps`, which start at these, and of `_gate`."""
        self.w_decay = weight(rngs, (width, len(steps_H)), ("width", None))
        self.b_decay = nnx.Param(steps_H)
        self.w_gate = weight(rngs, (width, len(steps_H) * self.value_size), ("width", "heads"))

    def _steps(self, x_BxLxD: Array) -> Array:
        """Before a softplus, how long the step is by which each head's memory decays."""
        return project(x_BxLxD, self.w_decay, bias=self.b_decay, dtype=jnp.float32)

    def _gate(self, x_BxLxD: Array) -> Array:
        return jax.nn.silu(project(x_BxLxD, self.w_gate))

    def _empty_memory(self, rows: int) -> Array:
        return jnp.zeros((rows, self.key_size, self.config.num_heads, self.value_size))

    def _convolved(
        self, x_BxLxD: Array, w: nnx.Param, taps: nnx.Param, context: Context, recent: State
    ) -> tuple[Array, State]:
        y, recent = self.window.slide(
            lambda a, at: convolve(a, taps[...], at, "heads"), project(x_BxLxD, w), context, recent
        )
        return ACTIVATIONS[self.config.activation](y.astype(jnp.float32)), recent

    def _unit(self, a_BxLxO: Array) -> Array:
        """Of length 1, for each value head."""
        a = a_BxLxO.reshape(*a_BxLxO.shape[:2], self.key_heads, -1)
        a *= jax.lax.rsqrt((a * a).sum(-1, keepdims=True) + 1e-6)
        return a.repeat(self.config.num_heads // self.key_heads, 2)
