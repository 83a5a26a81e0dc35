"""The attention kernels against a loop over queries that lists each one's keys."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_transformer import UserError
from moe_transformer.core import sharding
from moe_transformer.core.sharding import Device
from moe_transformer.kernels.attention import (
    Groups,
    Limit,
    Scoring,
    Span,
    fused,
    group_attention,
    span_attention,
)
from moe_transformer.kernels.attention.tiles import plan

B, H, G, S = 2, 4, 2, 23


def heads(length, rng, slots=S):
    shapes = (length, H, 6), (slots, G, 6), (slots, G, 5)
    return [rng.standard_normal((B, *shape), np.float32) for shape in shapes]


def random_span(length, rng):
    start, own, last = np.sort(rng.integers(0, S, (3, B, length)), 0)
    return Span(start, np.where(rng.random((B, length)) < 0.15, start, last + 1), own)


def oracle(q, k, v, visible_BxLxHxS, softcap=None):
    k, v = (a.repeat(H // G, 2) for a in (k, v))
    logits = jnp.einsum("blhc,bshc->blhs", q, k) / q.shape[-1] ** 0.5
    logits = softcap * jnp.tanh(logits / softcap) if softcap else logits
    weights = jnp.exp(logits) * visible_BxLxHxS
    total = weights.sum(-1) + ~visible_BxLxHxS.any(-1)
    return jnp.einsum("blhs,bshc->blhc", weights, v) / total[..., None], jnp.log(total)


def with_gradients(f):
    """`f(q, k, v, ...)` gives the output and the log-sum-exp, and both get a cotangent."""

    def loss(qkv, *rest):
        y, log_total = f(*qkv, *rest)
        log_total = jnp.where(log_total > -1e20, log_total, 0)
        return jnp.sin(y).sum() + jnp.sin(log_total).sum(), (y, log_total)

    return jax.jit(jax.grad(loss, has_aux=True))


def assert_same(ours, right):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5), ours, right)


@pytest.mark.parametrize(("tile", "softcap"), [(4, None), (5, 1.5), (32, 1.5)])
def test_any_spans(tile, softcap):
    ours = with_gradients(partial(span_attention, scoring=Scoring(tile, softcap)))
    right = with_gradients(partial(oracle, softcap=softcap))
    rng = np.random.default_rng(0)
    for _ in range(10):
        qkv, span = heads(11, rng), random_span(11, rng)
        visible = (span.start[..., None] <= np.arange(S)) & (np.arange(S) < span.stop[..., None])
        assert_same(ours(qkv, span), right(qkv, visible[:, :, None].repeat(H, 2)))


def keys_of(span, groups, limit, b, t, h):
    start, stop, own = (int(a[b, t]) for a in span[:3])
    group, memberships = groups.queries_BxLxH[b, t, h], groups.keys_BxSxGxM[b, :, h * G // H]
    if group < 0:
        return []
    shared = [start] if limit.shared_first else []
    members = [j for j in range(start, stop) if group in memberships[j] or j in shared]
    if not limit.capacity or not limit.latest:
        return members[: limit.capacity]
    behind, ahead = [j for j in members if j <= own], [j for j in members if j > own]
    room = max(limit.capacity // 2, limit.capacity - len(behind))
    return (behind + ahead[:room])[-limit.capacity :]


@pytest.mark.parametrize("length", [1, 11])
@pytest.mark.parametrize(
    "limit", [Limit(), Limit(True), Limit(True, 3, True), Limit(True, 3, False)], ids=str
)
def test_any_groups(limit, length):
    def attend(q, k, v, span, ids, key_ids):
        return group_attention(q, k, v, span, Groups(ids, key_ids, 4), limit, Scoring(4))

    ours, right, rng = with_gradients(attend), with_gradients(oracle), np.random.default_rng(0)
    for _ in range(10):
        qkv, span = heads(length, rng), random_span(length, rng)
        key_ids = rng.permuted(np.tile(np.arange(-1, 4), (B, S, G, 1)), axis=-1)[..., :2]
        groups = Groups(rng.integers(-1, 4, (B, length, H)), key_ids, 4)
        visible = np.zeros((B, length, H, S), bool)
        for query in np.ndindex(visible.shape[:3]):
            visible[query][keys_of(span, groups, limit, *query)] = True
        assert_same(ours(qkv, span, *groups[:2]), right(qkv, visible))


def test_dropout_is_the_same_however_it_is_computed_and_has_its_rate():
    rng, key, scoring = np.random.default_rng(0), jax.random.key(0), Scoring(4, dropout=0.25)
    qkv, span = heads(S, rng), random_span(S, rng)
    one = Groups(np.zeros((B, S, H), int), np.zeros((B, S, G, 1), int), 1)
    dense = partial(span_attention, span=span, scoring=scoring, key=key, dense=True)
    for other in (
        partial(dense, dense=False),
        lambda *qkv: group_attention(*qkv, span, one, Limit(), scoring, key),
    ):
        assert_same(with_gradients(other)(qkv), with_gradients(dense)(qkv))

    everything = Span(0 * span.start, 0 * span.stop + S, span.own)
    own_channel = np.broadcast_to(np.eye(S, dtype=np.float32)[:, None], (B, S, G, S))
    weights = S * np.asarray(dense(0 * qkv[0], qkv[1], own_channel, span=everything).values)
    np.testing.assert_allclose(weights[weights > 0], 1 / 0.75, rtol=1e-5)
    assert abs((weights == 0).mean() - 0.25) < 0.02
    assert len(np.unique(weights.reshape(-1, S), axis=0)) > 0.95 * B * S * H


def test_only_the_tiles_that_a_span_touches_are_visited():
    start = np.array([[0, 3], [9, 0], [5, 5], [7, 8]])
    stop = np.array([[1, 4], [13, 0], [5, 5], [9, 12]])
    first, steps = plan(start, stop, 4)
    assert steps.tolist() == [1, 2, 0, 2]
    assert first[steps > 0].tolist() == [0, 2, 1]


def test_groups_that_would_overflow_their_codes_are_refused():
    rng = np.random.default_rng(0)
    groups = Groups(np.zeros((B, 2, H), int), np.zeros((B, S, G, 1), int), 2**27)
    with pytest.raises(UserError, match="too many to sort"):
        group_attention(*heads(2, rng), random_span(2, rng), groups, Limit(), Scoring())


BANDS = [fused.Band(True), fused.Band(False), fused.Band(True, 4)]


@pytest.mark.parametrize("band", BANDS, ids=str)
@pytest.mark.parametrize("name", ["splash", "cudnn", "cudnn_masked"])
def test_the_fused_kernels_are_called_rightly(name, band):
    """cuDNN needs a GPU, so here XLA stands behind the same call."""
    option = {"interpret": True} if name == "splash" else {"implementation": "xla"}
    kernel = partial(getattr(fused, name), **option)
    segments = np.array([[1] * 9 + [2] * 10 + [0] * 4, [1] * S], np.int32)
    valid = (segments > 0)[..., None, None]
    visible = segments[..., None] == segments[:, None]
    visible &= np.tri(S, dtype=bool) | (not band.causal)
    visible &= ~np.tri(S, k=-(band.window or S), dtype=bool)

    def ours(*qkv):
        return fused.fused_attention(kernel, *qkv, segments, band) * valid, 0.0

    def right(*qkv):
        return oracle(*qkv, visible[:, :, None].repeat(H, 2))[0] * valid, 0.0

    qkv = tuple(heads(S, np.random.default_rng(0)))
    assert_same(with_gradients(ours)(qkv), with_gradients(right)(qkv))


def test_cudnn_keeps_apart_as_many_documents_as_tokens_in_bfloat16():
    q, k, v = jnp.asarray(9 * np.random.default_rng(0).normal(size=(3, 1, 384, 1, 8)), "bfloat16")
    y = fused.cudnn(q, k, v, 1 + np.arange(384)[None], fused.Band(False), "xla")
    np.testing.assert_array_equal(y, v)


@pytest.mark.parametrize(
    ("kind", "size", "name"),
    [
        ("NVIDIA A100-SXM4-80GB", 112, "cudnn"),
        ("NVIDIA A100-SXM4-80GB", 128, "cudnn_masked"),
        ("NVIDIA H100 80GB HBM3", 128, "cudnn"),
    ],
)
def test_cudnn_takes_a_mask_only_if_asked_and_heads_are_full(kind, size, name, monkeypatch):
    spec, gpu = fused.Heads(jnp.dtype("bfloat16"), size, size, 4096, BANDS[0]), Device("gpu", kind)
    assert not fused.available(spec, gpu)  # It needs the driver.
    monkeypatch.setattr(Device, "is_attached", True)
    assert fused.available(spec, gpu, allow_mask=True)[0] == name
    assert fused.available(spec, gpu) == (["cudnn"] if name == "cudnn" else [])


@pytest.mark.parametrize(("halo", "tile"), [((S - 1, 0), 4), ((S - 1, S - 1), 5), ((5, 2), 2)])
def test_static_blocks_equal_all_scores_at_once_with_dropout_too(halo, tile, monkeypatch):
    rng, own = np.random.default_rng(0), np.tile(np.arange(S), (B, 1))
    start, stop = (
        own - rng.integers(halo[0] + 1, size=(B, S)),
        own + rng.integers(halo[1] + 2, size=(B, S)),
    )
    span, qkv = Span(start.clip(0), stop.clip(0, S), own, halo), heads(S, rng)
    monkeypatch.setattr(sharding, "target_device", lambda: Device("gpu", "any"))

    def run(dense):
        def f(*qkv):
            return span_attention(
                *qkv, span, Scoring(tile, 2.0, 0.3), jax.random.key(0), dense=dense
            )

        assert "while" not in str(jax.make_jaxpr(with_gradients(f))(qkv))
        return with_gradients(f)(qkv)

    assert_same(run(False), run(True))
