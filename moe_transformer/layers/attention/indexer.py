"""DeepSeek sparse attention, or DSA (DeepSeek, 2025): a light indexer chooses each query's keys.

It scores a key by I = sum over its heads of w relu(q k), and the query attends to the K best. It
learns only from KL(p, softmax I) over those, where p is the attention's mean over its heads.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import weight
from moe_transformer.core.weights import Slice, from_bits
from moe_transformer.kernels.attention import Attended, Span
from moe_transformer.kernels.attention.indexing import choose_keys, index_scores
from moe_transformer.kernels.attention.softmax import HIDDEN
from moe_transformer.kernels.chunks import in_chunks
from moe_transformer.kernels.linear import project
from moe_transformer.layers.attention.rope import RoPE
from moe_transformer.layers.attention.settings import AttentionConfig
from moe_transformer.layers.norms import NormConfig

if TYPE_CHECKING:
    from moe_transformer.layers.attention.latent import MLAConfig


class Selected(NamedTuple):
    attended: Attended
    divergence_BxL: Array
    """The indexer's loss."""
    slots_BxLxK: Array
    weights_BxLxHxK: Array


class Indexer(nnx.Module):
    def __init__(self, mla: "MLAConfig", attention: AttentionConfig, width: int, rngs: nnx.Rngs):
        if attention.dropout or attention.qk_clip:
            raise UserError("mla.index_top_k takes no attention.dropout or attention.qk_clip.")
        if mla.index_size < mla.rotary_size:
            raise UserError(f"mla.index_size must be at least mla.rotary_size={mla.rotary_size}.")
        self.mla, self.attention, size = mla, attention, mla.index_size
        turning = attention.model_copy(update={"rotary_interleaved": mla.index_interleaved})
        self._encode = RoPE(turning, mla.rotary_size)
        self.w_q = weight(rngs, (mla.q_rank or width, mla.index_heads * size), (None, None))
        self.w_k = weight(rngs, (width, size), ("width", None))
        self.k_norm = NormConfig(kind="layer").build(size, rngs)
        self.w_heads = weight(rngs, (width, mla.index_heads), ("width", None))

    def keys(self, x_BxLxD: Array, positions_BxL: Array) -> Array:
        """[B, L, C]."""
        k_BxLxC = self.k_norm(project(jax.lax.stop_gradient(x_BxLxD), self.w_k))
        return self._encode(k_BxLxC[:, :, None], positions_BxL)[:, :, 0].astype(x_BxLxD.dtype)

    def queries(
        self, x_BxLxD: Array, latent_BxLxR: Array, positions_BxL: Array
    ) -> tuple[Array, Array]:
        """Returns each head's query, which comes from the attention's latent one, and weight."""
        x_BxLxD, latent_BxLxR = jax.lax.stop_gradient((x_BxLxD, latent_BxLxR))
        heads, size = self.mla.index_heads, self.mla.index_size
        q = project(latent_BxLxR, self.w_q).reshape(*x_BxLxD.shape[:2], heads, size)
        w_BxLxH = project(x_BxLxD, self.w_heads, dtype=jnp.float32) * (heads * size) ** -0.5
        return self._encode(q, positions_BxL), w_BxLxH

    def attend(
        self,
        q_BxLxHxC: Array,
        latents: Array | Slice,
        queries: tuple[Array, Array],
        keys: Array | Slice,
        span: Span,
    ) -> Selected:
        """`latents` [B, S, 1, C] are the keys and the values. Of them, only the chosen are read."""

        def some(
            _: Any, q: Array, index_q: Array, w_BxLxH: Array, start: Array, stop: Array
        ) -> Selected:
            slots_BxLxK = choose_keys(
                index_q, w_BxLxH, start, stop, keys, self.mla.index_top_k or 0
            )
            is_real_BxLxK, slots_BxLxK = slots_BxLxK >= 0, slots_BxLxK.clip(0)
            attended, weights = self._softmax(q, _rows(latents, slots_BxLxK, 0), is_real_BxLxK)
            p_BxLxK = jax.lax.stop_gradient(weights.mean(2))
            own_BxLxK = index_scores(_products(index_q, _rows(keys, slots_BxLxK)), w_BxLxH)
            log_q_BxLxK = jax.nn.log_softmax(jnp.where(is_real_BxLxK, own_BxLxK, HIDDEN))
            terms = jax.scipy.special.xlogy(p_BxLxK, p_BxLxK) - p_BxLxK * log_q_BxLxK
            return Selected(attended, terms.sum(-1), slots_BxLxK, weights)

        bounds = (jnp.broadcast_to(a, q_BxLxHxC.shape[:2]) for a in (span.start, span.stop))
        chunks = math.ceil(q_BxLxHxC.shape[1] / self.attention.tile)
        return in_chunks(some, chunks, q_BxLxHxC, *queries, *bounds)

    def _softmax(
        self, q: Array, chosen_BxLxKxC: Array, is_real_BxLxK: Array
    ) -> tuple[Attended, Array]:
        z = _products(q, chosen_BxLxKxC) * q.shape[-1] ** -0.5
        if cap := self.attention.softcap:
            z = cap * jnp.tanh(z / cap)
        z = jnp.where(is_real_BxLxK[:, :, None], z, HIDDEN)
        weights = jax.nn.softmax(z) * is_real_BxLxK[:, :, None]
        values = jnp.einsum(
            "blhk,blkc->blhc", weights.astype(q.dtype), chosen_BxLxKxC, preferred_element_type=float
        )
        return Attended(values, jax.nn.logsumexp(z, -1)), weights


def _products(q_BxLxHxC: Array, k_BxLxKxC: Array) -> Array:
    return jnp.einsum("blhc,blkc->blhk", q_BxLxHxC, k_BxLxKxC, preferred_element_type=float)


def _rows(cache: Array | Slice, slots_BxLxK: Array, *head: int) -> Array:
    rows_Bx1x1 = jnp.arange(len(slots_BxLxK))[:, None, None]
    if isinstance(cache, Slice):
        return from_bits(cache.stacked[rows_Bx1x1, cache.layer, slots_BxLxK, *head])
    return cache[rows_Bx1x1, slots_BxLxK, *head]
