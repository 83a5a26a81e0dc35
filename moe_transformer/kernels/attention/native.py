"""Flash attention over spans of keys."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moe_transformer.core import sharding
from moe_transformer.core.weights import Slice, sliced
from moe_transformer.kernels.native import ffi
from moe_transformer.kernels.native.primitive import Kernel


def takes_heads(q: Array, k: Array, v: Array) -> bool:
    """The kernel neither broadcasts nor checks: it would read past an array of another shape."""
    if not (q.ndim == k.ndim == v.ndim == 4 and q.dtype == k.dtype == v.dtype and k.size):
        return False
    (batch, _, heads, size), (_, slots, kv_heads, _) = q.shape, k.shape
    fits = k.shape == (batch, slots, kv_heads, size) and v.shape[:3] == k.shape[:3]
    return fits and heads % kv_heads == 0 and ffi.takes(q, k, v)


def native_attention(
    plain: Callable[..., Sequence[Array]],
    q: Array,
    k: Array | Slice,
    v: Array | Slice,
    start: Array,
    stop: Array,
) -> Sequence[Array]:
    """`plain(q, k, v, start, stop)`: the values [B, L, H, C], and their log-sum-exps."""
    stacked = ffi.in_place(k, v) if jax.sharding.get_abstract_mesh().size <= 1 else []

    def on_a_device(k: Array, v: Array, q: Array, start: Array, stop: Array) -> Sequence[Array]:
        kernel = Kernel(lambda *inputs: plain(*inputs[:5]), _forward, _backward)
        return kernel(q, k, v, start[..., 0], stop[..., 0], *stacked)

    shape = *q.shape[:2], k.shape[2]  # With an axis of heads, the bounds shard as the rest does.
    bounds = (jnp.broadcast_to(a[..., None], shape).astype(jnp.int32) for a in (start, stop))
    return sharding.per_shard(
        on_a_device, ("batch", None, "heads"), sliced(k), sliced(v), q, *bounds
    )


def _forward(*inputs: Array, save: bool) -> tuple[Sequence[Array], Sequence[Array]]:
    q, _, v, start, stop, *stacked = inputs
    if stacked:
        inputs = q, *stacked[:2], start, stop, stacked[2]
    outputs = ffi.call("attention_forward", inputs, [(*q.shape[:3], v.shape[3]), q.shape[:3]])
    return outputs, outputs if save else []


def _backward(
    inputs: Sequence[Array], saved: Sequence[Array], cotangents: Sequence[Array]
) -> list[Any]:
    shapes = [a.shape for a in inputs[:3]]
    return [*ffi.call("attention_backward", [*inputs[:5], *saved, *cotangents], shapes), None, None]
