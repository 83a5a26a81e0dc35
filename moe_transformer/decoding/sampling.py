"""Chooses a token from logits."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moe_transformer.core.errors import UserError
from moe_transformer.kernels.rows import logsumexp
from moe_transformer.routing.top_p import in_nucleus

_ALL, _FEW = 2**31 - 1, 64


class Sampler(NamedTuple):
    """Divides by the temperature, keeps the top k, then keeps the top p of what is left.

    Each field is a number or, after `stack`, has one for each row.
    """

    temperature: Any
    top_k: Any
    top_p: Any

    @classmethod
    def of(
        cls, temperature: float = 1, top_k: int | None = None, top_p: float | None = None
    ) -> "Sampler":
        if not 0 <= temperature < math.inf:
            raise UserError(f"the temperature is {temperature}: use 0 (greedy) or above.")
        if top_k is not None and top_k < 1:
            raise UserError(f"top-k is {top_k}: use 1 or more.")
        if top_p is not None and not 0 < top_p <= 1:
            raise UserError(f"top-p is {top_p}: use a number above 0, up to 1.")
        return cls(min(temperature, 1e38), min(top_k or _ALL, _ALL), top_p or 2)

    @classmethod
    def stack(cls, rows: Sequence["Sampler"]) -> "Sampler":
        return cls(*map(np.array, zip(*rows, strict=True), ("f", "i", "f")))

    def __call__(self, keys_B: Array, logits_BxV: Array) -> Array:
        """A row's own settings decide its way, and a way that no row takes costs nothing."""
        draws_B, size = self._draws(), logits_BxV.shape[1]
        is_whole_B, is_few_B = (self.top_k == _ALL) & (self.top_p > 1), self.top_k <= _FEW

        def scaled() -> Array:
            return (logits_BxV - logits_BxV.max(1, keepdims=True)) / self.temperature[:, None]

        def among(count: int) -> Array:
            top_BxK, ids_BxK = jax.lax.top_k(scaled(), min(count, size))
            top_BxK = jnp.where(
                jnp.arange(top_BxK.shape[1]) < self.top_k[:, None], top_BxK, -jnp.inf
            )
            kept_BxK = in_nucleus(jax.nn.softmax(top_BxK), self.top_p[:, None])
            top_BxK = jnp.where(kept_BxK, top_BxK, -jnp.inf)
            ranks_B = (top_BxK.at[:, 0].set(0) + jax.vmap(_noise)(keys_B, ids_BxK)).argmax(1)
            return jnp.take_along_axis(ids_BxK, ranks_B[:, None], 1)[:, 0]

        tokens_B = jnp.zeros(len(logits_BxV), jnp.int32)
        for takes_B, way in (
            (~draws_B, lambda: logits_BxV.argmax(1)),
            (draws_B & is_whole_B, lambda: jax.vmap(jax.random.categorical)(keys_B, scaled())),
            (draws_B & is_few_B, lambda: among(_FEW)),
            (draws_B & ~is_whole_B & ~is_few_B, lambda: among(size)),
        ):
            found_B = jax.lax.cond(takes_B.any(), way, lambda: jnp.zeros(len(logits_BxV), int))
            tokens_B = jnp.where(takes_B, found_B, tokens_B)
        return tokens_B

    def log_probs(self, logits_BxV: Array, tokens_B: Array) -> Array:
        """At each row's temperature, or at 1 if it is greedy, and before top-k and top-p."""
        shifted_BxV = logits_BxV - logits_BxV.max(1, keepdims=True)
        scaled_BxV = shifted_BxV / jnp.where(self._draws(), self.temperature, 1)[:, None]
        return jnp.take_along_axis(scaled_BxV, tokens_B[:, None], 1)[:, 0] - logsumexp(scaled_BxV)

    def _draws(self) -> Any:
        return self.temperature >= jnp.finfo(jnp.float32).tiny


def _noise(key: Array, ids_K: Array) -> Array:
    """Gumbel noise by id, as rounding, which depends on the batch, can swap two ranks."""
    return jax.vmap(lambda own: jax.random.gumbel(jax.random.fold_in(key, own)))(ids_K)


def row_keys(seeds_BxN: Array) -> Array:
    """From each row's seed, with its further numbers folded in."""
    keys_B = jax.vmap(jax.random.key)(seeds_BxN[:, 0])
    for numbers_B in seeds_BxN.T[1:]:
        keys_B = jax.vmap(jax.random.fold_in)(keys_B, numbers_B)
    return keys_B
