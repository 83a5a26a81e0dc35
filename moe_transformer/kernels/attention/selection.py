"""Whether a layer's attention runs on a fused kernel: if that won, or else passed its self-test."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from moe_transformer.core import sharding
from moe_transformer.core.errors import TrainingError, UserError
from moe_transformer.kernels import choices
from moe_transformer.kernels.attention import fused
from moe_transformer.kernels.attention.fused import Band, Kernel, Spec
from moe_transformer.kernels.attention.softmax import Scoring
from moe_transformer.kernels.attention.spans import Span, fastest_span_attention
from moe_transformer.kernels.contest import Contest, hold
from moe_transformer.kernels.self_test import self_test, warn_once

PLAIN = "spans"
"""The candidate that is not fused."""
_CHECKED_QUERIES = 256


def selected_kernel(q: Array, k: Array, v: Array, band: Band, *, insist: bool) -> Kernel | None:
    """For these heads `[B, L, ...]` on the current mesh."""
    spec, device = Spec(q.dtype, q.shape[3], v.shape[3], q.shape[1], band), sharding.target_device()
    mesh, shape = jax.sharding.get_abstract_mesh(), k.shape[:3]
    if mesh.size > 1 and not mesh.are_all_axes_manual:
        shape = NamedSharding(mesh, sharding.spec(fused.AXES, shape, mesh)).shard_shape(shape)
    rows, length, kv_heads = shape
    heads, kernel = (
        kv_heads * q.shape[2] // k.shape[2],
        fused.available(spec, device, allow_mask=insist),
    )
    case = (
        f"attention: {q.dtype} {[rows, length, heads, spec.key_size]}, values "
        f"{[kv_heads, spec.value_size]}, {'causal' if band.causal else 'unmasked'}"
        f"{f' window {band.window}' * bool(band.window)}, on {device.kind}"
    )
    contest = functools.partial(attention_contest, kernel, spec, rows, heads, kv_heads)
    if (measured := choices.chosen(case, contest)) and not insist:
        return None if measured == PLAIN else kernel
    return tested_kernel(spec, insist=insist)


def tested_kernel(spec: Spec, *, insist: bool) -> Kernel | None:
    """The target device's, if it suits these heads and passes its self-test."""
    kernel = fused.available(spec, sharding.target_device(), allow_mask=insist)
    if not kernel and insist:
        raise UserError(
            "attention.mode=fused needs a TPU, or an NVIDIA GPU with model.dtype=bfloat16 and "
            "heads of up to 128 channels, or 256 on Hopper. Use auto."
        )
    band = spec.band._replace(window=spec.band.window and min(spec.band.window, fused.LANES))
    small = spec._replace(length=2 * fused.LANES, band=band)
    if not kernel:
        return None
    known = choices.known_fault(kernel.__name__) * (not insist)
    if not (fault := known or self_test(_fault, kernel, small)):
        return kernel
    if insist and kernel is fused.cudnn and not self_test(_fault, fused.cudnn_masked, small):
        return fused.cudnn_masked
    if insist:
        raise TrainingError(f"the fused attention kernel {fault}. Set attention.mode=auto.")
    warn_once(f"THE FUSED ATTENTION KERNEL FAILED ITS SELF-TEST, and is not used: it {fault}.")
    return None


def attention_contest(
    kernel: Kernel | None, spec: Spec, rows: int, heads: int, kv_heads: int
) -> Contest:
    """Each row has two documents. The reference runs a sample of the queries."""
    dtype, key_size, value_size, length, band = spec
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

    runs: dict[str, Any] = {PLAIN: plain}
    if kernel:
        runs = {kernel.__name__: functools.partial(fused.fused_attention, kernel, band=band)} | runs
    return Contest(runs, reference, inputs, (slots_L % sample.step == 0)[:, None, None])


def _fault(kernel: Kernel, spec: Spec) -> str:
    contest = attention_contest(kernel, spec, 1, 2, 1)
    alone = {"": contest.candidates[kernel.__name__]}
    return hold(contest._replace(candidates=alone))[""].fault
