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
    if jax.sharding.get_abstract_mesh().size > 1 or type(k) is not type(v):
        k, v = sliced(k), sliced(v)

    def on_a_device(k: Any, v: Any, q: Array, start: Array, stop: Array) -> Sequence[Array]:
        return Kernel(plain, _forward, _backward)(q, k, v, start[..., 0], stop[..., 0])

    shape = *q.shape[:2], k.shape[2]  # With an axis of heads, the bounds shard as the rest does.
    bounds = (jnp.broadcast_to(a[..., None], shape).astype(jnp.int32) for a in (start, stop))
    return sharding.per_shard(on_a_device, ("batch", None, "heads"), k, v, q, *bounds)


def _forward(q: Array, k: Any, v: Any, *bounds: Array, save: bool) -> tuple[Any, Any]:
    if isinstance(k, Slice):  # The layers of a KV cache are its second axis.
        inputs = q, k.stacked, v.stacked, *bounds, k.layer
    else:
        inputs = q, k, v, *bounds
    outputs = ffi.call("attention_forward", inputs, [(*q.shape[:3], v.shape[3]), q.shape[:3]])
    return outputs, outputs if save else []


def _backward(inputs: Any, saved: Sequence[Array], cotangents: Sequence[Array], _: Any) -> Any:
    arrays, shapes = [*map(sliced, inputs), *saved, *cotangents], [a.shape for a in inputs[:3]]
    return [*ffi.call("attention_backward", arrays, shapes), None, None]
