"""Chooses a token from logits."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.errors import UserError


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Divides by the temperature, keeps the top k, then keeps the top p of what is left."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"the temperature is {self.temperature}: use 0 (greedy) or above.")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top-k is {self.top_k}: use 1 or more.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top-p is {self.top_p}: use a number above 0, up to 1.")

    def __call__(self, key: Array, logits_V: Array) -> Array:
        if self.temperature < jnp.finfo(jnp.float32).tiny:
            return logits_V.argmax()
        logits_V = (logits_V - logits_V.max()) / self.temperature
        if self.top_k is None and self.top_p is None:
            return jax.random.categorical(key, logits_V)
        top_K, ids_K = jax.lax.top_k(logits_V, min(self.top_k or len(logits_V), len(logits_V)))
        if self.top_p is not None:
            p_K = jax.nn.softmax(top_K)
            top_K = jnp.where(p_K.cumsum() - p_K < self.top_p, top_K, -jnp.inf).at[0].set(0)
        return ids_K[jax.random.categorical(key, top_K)]
