"""The fused attention kernels, as `choose` sees them."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moe_transformer.core import sharding
from moe_transformer.core.errors import UserError
from moe_transformer.kernels.attention import fused
from moe_transformer.kernels.attention.fused import Band, Heads
from moe_transformer.kernels.attention.softmax import Scoring
from moe_transformer.kernels.attention.spans import Span, fastest_span_attention
from moe_transformer.kernels.autotuning import Benchmark
from moe_transformer.kernels.choice import Spec

PLAIN = "spans"
"""The candidate that is not fused."""
_CHECKED_QUERIES = 256


@dataclasses.dataclass(frozen=True)
class AttentionSpec(Spec):
    operation = "attention"
    remedy = "Set attention.mode=auto."
    surest = "attention.mode=blockwise"

    heads: Heads
    must_fuse: bool
    rows: int = 1
    query_heads: int = 2
    kv_heads: int = 1

    @classmethod
    def of(cls, q: Array, k: Array, v: Array, band: Band, *, must_fuse: bool) -> Self:
        """For one device's share of these heads `[B, L, ...]` on the current mesh."""
        mesh, shape = jax.sharding.get_abstract_mesh(), k.shape[:3]
        if mesh.size > 1 and not mesh.are_all_axes_manual:
            axes = zip(fused.AXES, shape, sharding.spec(fused.AXES, shape, mesh), strict=True)
            shape = tuple(n // (sharding.shards(a, mesh) if over else 1) for a, n, over in axes)
        rows, length, kv_heads = shape
        heads = Heads(q.dtype, q.shape[3], v.shape[3], length, band)
        return cls(heads, must_fuse, rows, kv_heads * q.shape[2] // k.shape[2], kv_heads)

    def candidates(self, device: sharding.Device) -> list[str]:
        names = fused.available(self.heads, device, allow_mask=self.must_fuse)
        if self.must_fuse and not names:
            raise UserError(
                "attention.mode=fused needs a TPU, or an NVIDIA GPU with model.dtype=bfloat16 and "
                "heads of up to 128 channels, or 256 on Hopper. Use auto."
            )
        return names if self.must_fuse else [*names, PLAIN]

    def benchmark(self, names: Sequence[str]) -> Benchmark:
        return attention_benchmark(names, self.heads, self.rows, self.query_heads, self.kv_heads)

    def fields(self) -> dict[str, Any]:
        dtype, key_size, value_size, length, band = self.heads
        return {
            "q": f"{dtype}{[self.rows, length, self.query_heads, key_size]}",
            "values": [self.kv_heads, value_size],
            **band._asdict(),
        }

    def test_cases(self, name: str) -> Iterator[Spec]:
        if name != PLAIN:
            causal, window = self.heads.band
            band = Band(causal, window and min(window, fused.LANES))
            yield AttentionSpec(self.heads._replace(length=2 * fused.LANES, band=band), True)


def attention_benchmark(
    names: Sequence[str], sizes: Heads, rows: int, heads: int, kv_heads: int
) -> Benchmark:
    """Each row has two documents. The reference runs a sample of the queries."""
    dtype, key_size, value_size, length, band = sizes
    sample, slots_L = slice(None, None, -(-length // _CHECKED_QUERIES)), np.arange(length)
    behind, ahead = (band.window or length) - 1, 0 if band.causal else length - 1

    def inputs(key: Array) -> tuple[Any, ...]:
        shapes = (heads, key_size), (kv_heads, key_size), (kv_heads, value_size)
        drawn = zip(jax.random.split(key, 3), shapes, strict=True)
        qkv = (jax.random.normal(key, (rows, length, *shape), dtype) for key, shape in drawn)
        return *qkv, jnp.tile(1 + (slots_L >= 2 * length // 5), (rows, 1))

    def reference(q: Array, k: Array, v: Array, segments_BxL: Array) -> Array:
        k, v = (a.astype(jnp.float32).repeat(heads // kv_heads, 2) for a in (k, v))
        logits = jnp.einsum("blhc,bshc->bhls", q[:, sample], k) * key_size**-0.5
        offsets_LxS = slots_L - slots_L[sample, None]
        visible = segments_BxL[:, None, sample, None] == segments_BxL[:, None, None]
        visible &= (-behind <= offsets_LxS) & (offsets_LxS <= ahead)
        y = jnp.einsum("bhls,bshc->blhc", jax.nn.softmax(logits, where=visible), v)
        return jnp.zeros((*q.shape[:3], value_size), dtype).at[:, sample].set(y.astype(dtype))

    def plain(q: Array, k: Array, v: Array, segments_BxL: Array) -> Array:
        cut_Bx1, is_first = (segments_BxL == 1).sum(1, keepdims=True), segments_BxL == 1
        bounds = jnp.where(is_first, 0, cut_Bx1), jnp.where(is_first, cut_Bx1, length)
        span = Span(*bounds, jnp.tile(slots_L, (rows, 1))).near(behind, ahead)
        span = span._replace(halo=(behind, ahead))
        return fastest_span_attention(q, k, v, span, Scoring(), None, dense=False)[0].astype(dtype)

    def candidate(name: str) -> Any:
        if name == PLAIN:
            return plain
        return functools.partial(fused.fused_attention, fused.KERNELS[name], band=band)

    checked_Lx1x1 = (slots_L % sample.step == 0)[:, None, None]
    return Benchmark({name: candidate(name) for name in names}, reference, inputs, checked_Lx1x1)
