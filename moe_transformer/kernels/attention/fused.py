"""The flash attention that JAX ships: Splash on a TPU, and cuDNN's on a GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moe_transformer import sharding
from moe_transformer.kernels.moe.layout import pad_to
from moe_transformer.kernels.self_test import find_fault

LANES = 128
Kernel = Callable[[Array, Array, Array, Array, bool], Array]


def splash(
    q: Array, k: Array, v: Array, segments_BxL: Array, causal: bool, interpret: bool = False
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as ops

    _, length, heads, size = q.shape
    block = next(size for size in (512, 256, LANES) if length % size == 0)
    mask = (ops.CausalMask if causal else ops.FullMask)((length, length))
    kernel = ops.make_splash_mha_single_device(
        ops.MultiHeadMask([mask] * heads),
        block_sizes=ops.BlockSizes(*[block] * 8),  # type: ignore
        interpret=interpret,
    )
    q, k, v = (a.swapaxes(1, 2) for a in (q * size**-0.5, k, v))
    return jax.vmap(kernel)(q, k, v, ops.SegmentIds(segments_BxL, segments_BxL)).swapaxes(1, 2)  # type: ignore


def cudnn(
    q: Array, k: Array, v: Array, segments_BxL: Array, causal: bool, implementation: Any = "cudnn"
) -> Array:
    """JAX's public call takes packed documents only as a mask, which all heads share."""
    mask = segments_BxL[:, None, :, None] == segments_BxL[:, None, None]
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=causal, implementation=implementation
    )


class Spec(NamedTuple):
    dtype: np.dtype
    key_size: int
    value_size: int


def available(spec: Spec, device: sharding.Device) -> Kernel | None:
    """The kernel for such heads on this device, if there is one."""
    dtype, key_size, value_size = spec
    if device.platform == "tpu":
        return splash
    suits_cudnn = dtype == jnp.bfloat16 and key_size == value_size <= 128 and key_size % 8 == 0
    return cudnn if suits_cudnn and device.platform == "gpu" else None


def fused_attention(
    kernel: Kernel, q: Array, k: Array, v: Array, segments_BxL: Array, causal: bool
) -> Array:
    """[B, L, H, C]: each token attends to its document. Padding attends to padding."""
    length = q.shape[1]

    def run(k: Array, v: Array, q: Array, segments_BxLxG: Array) -> Array:
        more = length + -length % LANES
        q, k, v = (pad_to(a, None, more, None, None) for a in (q, k, v))
        return kernel(q, k, v, pad_to(segments_BxLxG[..., 0], None, more), causal)[:, :length]

    segments_BxLxG = segments_BxL[..., None].repeat(k.shape[2], -1)
    return sharding.per_shard(run, ("batch", None, "heads"), k, v, q, segments_BxLxG)


def fault(kernel: Kernel, spec: Spec) -> str:
    """How the kernel fails on a small case on this machine, or nothing if it does not."""
    dtype, key_size, value_size = spec
    rng, length = np.random.default_rng(0), 2 * LANES
    shapes = (2, key_size), (1, key_size), (1, value_size), (2, value_size)
    *inputs, dy = (jnp.asarray(rng.standard_normal((1, length, *s)), dtype) for s in shapes)
    segments = 1 + (np.arange(length)[None] > 100).astype(np.int32)
    visible = np.tril(segments == segments.T)

    def plain(q: Array, k: Array, v: Array) -> Array:
        logits = jnp.einsum("blhc,bsgc->bhls", q, k) * key_size**-0.5
        return jnp.einsum("bhls,bsgc->blhc", jax.nn.softmax(logits, where=visible), v)

    return find_fault(lambda *qkv: kernel(*qkv, jnp.asarray(segments), True), plain, inputs, dy)  # type: ignore
