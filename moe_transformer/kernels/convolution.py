"""Convolution along the documents of a row, a tap at a time. W counts taps.

A grouped convolution could not stop at a document's edge, and XLA's is slow on a CPU.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from moe_transformer import sharding


def convolve(
    x_BxLxI: Array, w: Array, segments_BxL: Array, dilation: int, behind: int, channels: str | None
) -> Array:
    """y[t] = Σ x[t - behind + i · dilation] · w[i], with zeros outside the document of t.

    `w` is [W, I, O], or [W, I] to filter each channel alone. `channels` is the logical axis of I.
    """
    mesh, (batch, length) = jax.sharding.get_abstract_mesh(), segments_BxL.shape
    (cut,) = sharding.spec(("length",), (length,), mesh)
    pieces = sharding.shards("length", mesh) if cut else 1
    ahead = (len(w) - 1) * dilation - behind
    widen = partial(sharding.with_halos, axis=1, mesh_axes=cut, behind=behind, ahead=ahead)

    def in_pieces(a: Array, *more_axes: str | None) -> Array:
        """[B, P, S, ...]: the P devices' pieces of a row, each between its halos."""
        a = sharding.per_shard(widen, ("batch", "length", *more_axes), a)
        return a.reshape(batch, pieces, -1, *a.shape[2:])

    x_BxPxSxI, segments_BxPxS = in_pieces(x_BxLxI, channels), in_pieces(segments_BxL)
    shifted = partial(lax.dynamic_slice_in_dim, slice_size=length // pieces, axis=2)
    own_BxPxL = jnp.where(segments_BxL > 0, segments_BxL, -1).reshape(batch, pieces, -1)

    @partial(jax.checkpoint, prevent_cse=False)  # The backward pass keeps x once, not W times.
    def add(y: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
        start, w_tap = tap
        same_BxPxL = shifted(segments_BxPxS, start) == own_BxPxL
        x = jnp.where(same_BxPxL[..., None], shifted(x_BxPxSxI, start), 0)
        if w_tap.ndim == 1:
            return y + x * w_tap, None
        return y + jnp.matmul(x, w_tap.astype(x.dtype), preferred_element_type=y.dtype), None

    zeros = jnp.zeros((*own_BxPxL.shape, w.shape[-1]), jnp.float32)
    taps = dilation * jnp.arange(len(w)), w
    # Written out, the taps fuse into one pass, but a CPU is then slow to sum their gradients.
    y, _ = lax.scan(add, zeros, taps, unroll=not sharding.on_cpu())
    return y.reshape(batch, length, -1).astype(x_BxLxI.dtype)
