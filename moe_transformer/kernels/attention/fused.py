"""The flash attention that JAX ships: Splash on a TPU, and cuDNN's on a GPU."""

import itertools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moe_transformer.core import sharding
from moe_transformer.kernels.moe.layout import pad_to

LANES = 128
AXES = "batch", None, "heads"
_APART = 2.0**30  # Far above any logit, and far from overflowing.


class Band(NamedTuple):
    """What a token sees of its document."""

    causal: bool
    window: int | None = None
    """In a causal band, the most tokens, its own among them."""


class Heads(NamedTuple):
    dtype: np.dtype
    key_size: int
    value_size: int
    length: int
    band: Band


Kernel = Callable[[Array, Array, Array, Array, Band], Array]
"""(q, k, v, segments_BxL, band) -> [B, L, H, C]"""


def splash(
    q: Array, k: Array, v: Array, segments_BxL: Array, band: Band, interpret: bool = False
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as ops

    _, length, heads, size = q.shape
    block = next(size for size in (512, 256, LANES) if length % size == 0)
    mask: Any = (ops.CausalMask if band.causal else ops.FullMask)((length, length))
    if band.window:
        mask = ops.LocalMask((length, length), (band.window - 1, 0), 0)
    kernel = ops.make_splash_mha_single_device(
        ops.MultiHeadMask([mask] * heads),
        block_sizes=ops.BlockSizes(*[block] * 8),  # type: ignore
        interpret=interpret,
    )
    q, k, v = (a.swapaxes(1, 2) for a in (q * size**-0.5, k, v))
    return jax.vmap(kernel)(q, k, v, ops.SegmentIds(segments_BxL, segments_BxL)).swapaxes(1, 2)  # type: ignore


def cudnn(
    q: Array, k: Array, v: Array, segments_BxL: Array, band: Band, implementation: Any = "cudnn"
) -> Array:
    """Keeps packed documents apart with no L x L mask, by a few more channels in each head.

    Each document has its own half of them. A key is 1 on that half, and a query is -_APART on the
    other. So they add exactly 0 to a logit within a document, and at most -_APART across two.
    """
    length, extra = q.shape[1], _channels(q.shape[1])
    halves = list(itertools.islice(itertools.combinations(range(extra), extra // 2), length))
    codes_LxC = np.zeros((length, extra), bool)
    np.put_along_axis(codes_LxC, np.array(halves), True, 1)
    documents_BxL = (jnp.diff(segments_BxL, prepend=segments_BxL[:, :1]) != 0).cumsum(1)
    own_BxLx1xC = jnp.asarray(codes_LxC)[documents_BxL][:, :, None]

    def marked(a: Array, marks: Array) -> Array:
        return jnp.concatenate([a, marks.astype(a.dtype).repeat(a.shape[2], 2)], -1)

    heads = marked(q, jnp.where(own_BxLx1xC, 0, -_APART)), marked(k, own_BxLx1xC), v
    return _attend(heads, q.shape[-1], band, implementation=implementation)


def cudnn_masked(
    q: Array, k: Array, v: Array, segments_BxL: Array, band: Band, implementation: Any = "cudnn"
) -> Array:
    """For heads that have no room for more channels. All of a row's heads share one mask."""
    mask = segments_BxL[:, None, :, None] == segments_BxL[:, None, None]
    return _attend((q, k, v), q.shape[-1], band, mask=mask, implementation=implementation)


def _attend(heads: tuple[Array, ...], key_size: int, band: Band, **options: Any) -> Array:
    size = _rounded(max(a.shape[-1] for a in heads))
    return jax.nn.dot_product_attention(
        *(pad_to(a, None, None, None, size) for a in heads),
        scale=key_size**-0.5,
        is_causal=band.causal,
        local_window_size=(band.window - 1, 0) if band.window else None,
        **options,
    )[..., : heads[2].shape[-1]]


def _channels(length: int) -> int:
    """Enough that each token could be a document."""
    return next(n for n in itertools.count(8, 8) if math.comb(n, n // 2) >= length)


def _rounded(size: int, multiple: int = 8) -> int:
    return size + -size % multiple


KERNELS: dict[str, Kernel] = {"splash": splash, "cudnn": cudnn, "cudnn_masked": cudnn_masked}


def available(heads: Heads, device: sharding.Device, *, allow_mask: bool = False) -> list[str]:
    """Returns the kernels for such heads on this device, best first."""
    if device.platform == "tpu":
        return ["splash"]
    # cuDNN builds its kernels through the driver, so a GPU that is only compiled for has none.
    is_nvidia = device.kind.startswith("NVIDIA") and device.is_attached
    if not (is_nvidia and heads.dtype == jnp.bfloat16):
        return []
    most = 256 if re.search(r"NVIDIA G?H\d", device.kind) else 128
    key_sizes = {"cudnn": heads.key_size + _channels(_rounded(heads.length, LANES))}
    if allow_mask:
        key_sizes["cudnn_masked"] = heads.key_size
    return [name for name, size in key_sizes.items() if max(size, heads.value_size) <= most]


def fused_attention(
    kernel: Kernel, q: Array, k: Array, v: Array, segments_BxL: Array, band: Band
) -> Array:
    """[B, L, H, C]: each token attends to its document. Padding attends to padding."""
    length = q.shape[1]

    def run(k: Array, v: Array, q: Array, segments_BxLxG: Array) -> Array:
        more = _rounded(length, LANES)
        q, k, v = (pad_to(a, None, more, None, None) for a in (q, k, v))
        return kernel(q, k, v, pad_to(segments_BxLxG[..., 0], None, more), band)[:, :length]

    segments_BxLxG = segments_BxL[..., None].repeat(k.shape[2], -1)
    return sharding.per_shard(run, AXES, k, v, q, segments_BxLxG)
