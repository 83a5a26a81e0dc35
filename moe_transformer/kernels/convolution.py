"""Convolution and pooling along the documents of a row, a tap at a time. W counts taps.

A grouped convolution could not stop at a document's edge, and XLA's is slow on a CPU.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from moe_transformer.core import sharding


class Taps(NamedTuple):
    """Which tokens each token reads. It never reads padding or another document."""

    offsets: Sequence[int]
    segments_BxL: Array
    usable_WxBxL: Array | None = None
    """False where a tap must not be read for another reason, such as the edge of a grid."""


def convolve(x_BxLxI: Array, w: Array, taps: Taps, channels: str | None = None) -> Array:
    """y[t] = Σ x[t + offsets[i]] · w[i].

    `w` is [W, I, O], or [W, I] to filter each channel alone. `channels` is the logical axis of I.
    """

    def add(y: Array, x: Array, w_tap: Array) -> Array:
        if w_tap.ndim == 1:
            return y + x * w_tap
        return y + jnp.matmul(x, w_tap.astype(x.dtype), preferred_element_type=y.dtype)

    return _fold(add, 0, w.shape[-1], x_BxLxI, w, taps, channels)


def max_pool(x_BxLxI: Array, taps: Taps) -> Array:
    y = _fold(lambda y, x, _: jnp.maximum(y, x), -jnp.inf, x_BxLxI.shape[-1], x_BxLxI, None, taps)
    return jnp.where(taps.segments_BxL[..., None] > 0, y, 0)


def mean_pool(x_BxLxI: Array, taps: Taps) -> Array:
    """Over the taps that are read."""
    count = len(taps.offsets)
    ones_BxLx1 = jnp.ones((*x_BxLxI.shape[:2], 1))
    sums, counts = (convolve(a, jnp.ones((count, a.shape[2])), taps) for a in (x_BxLxI, ones_BxLx1))
    return (sums / counts.clip(1)).astype(x_BxLxI.dtype)


def _fold(
    combine: Callable[[Array, Array, Any], Array],
    neutral: float,
    width: int,
    x_BxLxI: Array,
    w: Array | None,
    taps: Taps,
    channels: str | None = None,
) -> Array:
    """`y = combine(y, shifted x, w[i])` in float32. What is not read is `neutral`."""
    mesh, (batch, length) = jax.sharding.get_abstract_mesh(), taps.segments_BxL.shape
    (over,) = sharding.spec(("length",), (length,), mesh)
    pieces = sharding.shards("length", mesh) if over else 1
    behind, ahead = max(0, -min(taps.offsets)), max(0, *taps.offsets)
    widen = partial(sharding.with_halos, axis=1, mesh_axes=over, behind=behind, ahead=ahead)

    def in_pieces(a: Array, *more_axes: str | None) -> Array:
        """[B, P, S, ...]: the P devices' pieces of a row, each between its halos."""
        a = sharding.per_shard(widen, ("batch", "length", *more_axes), a)
        return a.reshape(batch, pieces, -1, *a.shape[2:])

    x_BxPxSxI, segments_BxPxS = in_pieces(x_BxLxI, channels), in_pieces(taps.segments_BxL)
    shifted = partial(lax.dynamic_slice_in_dim, slice_size=length // pieces, axis=2)
    own_BxPxL = jnp.where(taps.segments_BxL > 0, taps.segments_BxL, -1).reshape(batch, pieces, -1)

    @partial(jax.checkpoint, prevent_cse=False)  # The backward pass keeps x once, not W times.
    def step(y: Array, tap: Any) -> tuple[Array, None]:
        start, w_tap, usable_BxL = tap
        read_BxPxL = shifted(segments_BxPxS, start) == own_BxPxL
        if usable_BxL is not None:
            read_BxPxL &= usable_BxL.reshape(read_BxPxL.shape)
        x = jnp.where(read_BxPxL[..., None], shifted(x_BxPxSxI, start), neutral)
        return combine(y, x, w_tap), None

    start = jnp.full((*own_BxPxL.shape, width), neutral, jnp.float32)
    each = behind + jnp.array(taps.offsets), w, taps.usable_WxBxL
    # Written out, the taps fuse into one pass, but a CPU is then slow to sum their gradients.
    y, _ = lax.scan(step, start, each, unroll=not sharding.on_cpu())
    return y.reshape(batch, length, -1).astype(x_BxLxI.dtype)
