"""The position encoding of queries and keys: RoPE, or rotary positions (Su et al., 2021)."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from moe_transformer.core.errors import UserError
from moe_transformer.kernels.rows import rope
from moe_transformer.layers.attention.settings import AttentionConfig


@dataclasses.dataclass(frozen=True)
class RoPE:
    """Turns the first `channels` of a head. Interleaved ones come out with the even ones first."""

    config: AttentionConfig
    channels: int

    def __post_init__(self) -> None:
        own = self.config
        if own.rotary and (self.channels % 2 or not self.channels):
            raise UserError(
                f"attention.rotary turns pairs of channels, and a head has {self.channels} to "
                "turn. Set an even attention.key_size, or another attention.rotary_share."
            )
        if own.rotary_scaling and fast_turns(own) < own.rotary_slow_turns:
            raise UserError("attention.rotary_fast_turns is below attention.rotary_slow_turns.")

    def __call__(self, a_BxLxHxC: Array, positions_BxL: Array) -> Array:
        if not self.config.rotary:
            return a_BxLxHxC
        turning, rest = a_BxLxHxC[..., : self.channels], a_BxLxHxC[..., self.channels :]
        if self.config.rotary_interleaved:
            turning = turning.reshape(*turning.shape[:3], -1, 2).mT.reshape(turning.shape)
        turning = rope(turning, positions_BxL[..., None] * self.frequencies())
        turning = turning if gain(self.config) == 1 else turning * gain(self.config)
        return jnp.concatenate([turning, rest], -1) if rest.size else turning

    def frequencies(self) -> np.ndarray:
        """Each pair's, in radians a token."""
        own, half = self.config, self.channels // 2
        plain = own.rotary_base ** (-np.arange(half) / half)
        scaled = _SCALED_SHARE[own.rotary_scaling or "linear"](own, plain)
        turns = np.arange(half) < int(own.rotary_fastest * half)
        return (turns * plain * (1 - scaled + scaled / own.rotary_factor)).astype(np.float32)


def fast_turns(own: AttentionConfig) -> float:
    return own.rotary_fast_turns or (4.0 if own.rotary_scaling == "llama3" else 32.0)


def gain(own: AttentionConfig) -> float:
    return own.rotary_gain or yarn_gain(own.rotary_factor if own.rotary_scaling == "yarn" else 1)


def yarn_gain(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(factor)


def _yarn(own: AttentionConfig, plain: np.ndarray) -> np.ndarray:
    """A ramp over the channels' numbers (Peng et al., 2023)."""
    first, last = (
        len(plain) * math.log(own.rotary_length / (math.tau * turns), own.rotary_base)
        for turns in (fast_turns(own), own.rotary_slow_turns)
    )
    if own.rotary_truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    return ((np.arange(len(plain)) - first) / (last - first or 1e-3)).clip(0, 1)


def _llama3(own: AttentionConfig, plain: np.ndarray) -> np.ndarray:
    """A ramp over the turns."""
    turns, fast = own.rotary_length * plain / math.tau, fast_turns(own)
    return ((fast - turns) / (fast - own.rotary_slow_turns or 1e-9)).clip(0, 1)


_SCALED_SHARE = {"linear": lambda _, plain: np.ones_like(plain), "yarn": _yarn, "llama3": _llama3}
