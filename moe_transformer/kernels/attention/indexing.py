"""An indexer's scores, and the keys that they choose. On a CPU a native kernel chooses."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core.weights import Slice, sliced
from moe_transformer.kernels.native import ffi
from moe_transformer.kernels.native.primitive import run_kernel


def index_scores(products_BxLxHxS: Array, w_BxLxH: Array) -> Array:
    return (w_BxLxH[..., None] * jax.nn.relu(products_BxLxHxS)).sum(2)


def choose_keys(
    q_BxLxHxC: Array, w_BxLxH: Array, start: Array, stop: Array, keys: Array | Slice, k: int
) -> Array:
    """[B, L, K]: the slots of each query's best `keys` [B, S, C] within its span, and then -1.

    Ties go to the earlier key. Nothing gets a gradient.
    """
    shape = *start.shape, min(k, keys.shape[1])

    def plain(q: Array, w: Array, start: Array, stop: Array, keys: Array) -> Array:
        scores = index_scores(
            jnp.einsum("blhc,bsc->blhs", q, keys, preferred_element_type=float), w
        )
        slots_S = jnp.arange(keys.shape[1])
        is_seen = (start[..., None] <= slots_S) & (slots_S < stop[..., None])
        # `top_k` would put -0 below 0.
        ranked = jnp.where(is_seen, jnp.where(scores == 0, 0, scores), -jnp.inf)
        top, slots = jax.lax.top_k(ranked, shape[-1])
        return jnp.where(top == -jnp.inf, -1, slots)

    def forward(*inputs: Any, save: bool) -> Any:
        *rest, keys = inputs
        stacked = (keys.stacked, keys.layer) if isinstance(keys, Slice) else (keys,)
        return ffi.call("choose_keys", [*rest, *stacked], [shape], dtype=jnp.int32), []

    q, w, keys = jax.lax.stop_gradient((q_BxLxHxC, w_BxLxH.astype(jnp.float32), keys))
    inputs = q, w, start.astype(jnp.int32), stop.astype(jnp.int32)
    if ffi.takes_whole(q, keys):
        return run_kernel(plain, forward, lambda *_: [None] * 5, *inputs, keys)
    return plain(*inputs, sliced(keys))
