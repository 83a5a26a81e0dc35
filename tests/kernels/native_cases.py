"""A call of each native kernel with awkward sizes, beside a plain formula for the same thing."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moe_transformer.core.weights import FORMATS, Slice, Weight
from moe_transformer.kernels import ClampedSwiGLU, expert_ffn, rows, streams
from moe_transformer.kernels.attention import Scoring, Span
from moe_transformer.kernels.attention.indexing import choose_keys
from moe_transformer.kernels.attention.spans import fastest_span_attention
from moe_transformer.kernels.delta_rule import chunked_delta_rule, delta_rule
from moe_transformer.kernels.linear import project, project_grouped
from tests.kernels.oracle import random_arrays, random_ids

BF16, F32 = jnp.bfloat16, jnp.float32


class Case(NamedTuple):
    native: Callable
    oracle: Callable
    arrays: Callable


def both_passes(f, arrays):
    y, vjp = jax.vjp(f, *arrays)
    dy = jax.tree.map(lambda a: np.cos(np.arange(a.size)).reshape(a.shape).astype(a.dtype), y)
    return y, vjp(dy)


def normal(*shapes, dtypes=(F32,) * 3, scale=1):
    def draw():
        rng, pairs = np.random.default_rng(0), zip(shapes, dtypes, strict=False)
        return [(scale * rng.standard_normal(shape)).astype(dtype) for shape, dtype in pairs]

    return draw


def experts(ids, count, width, hidden, gated=True, activation="silu", dtypes=(F32, F32), seed=0):
    """Whatever has no expert is NaN, and some of its ids are past the last expert."""
    unused = ids < 0
    ids = np.where(unused & (np.arange(len(ids)) % 2 == 0)[:, None], count, ids).astype(np.int32)

    def arrays():
        named = random_arrays(*ids.shape, count, width, hidden, gated, seed)
        named["gates"][unused] = named["x"][unused.all(1)] = np.nan
        weights = [named["w_in"], named["w_out"], *[named["w_gate"]] * gated, *named["w_hidden"]]
        return named["x"].astype(dtypes[0]), named["gates"], *(w.astype(dtypes[1]) for w in weights)

    def run(backend, x, gates, w_in, w_out, *rest):
        more = {"w_gate": rest[0] if gated else None, "w_hidden": rest[gated:]}
        return expert_ffn(
            x, ids, gates, w_in, w_out, **more, activation=activation, backend=backend
        )

    return Case(partial(run, "native"), partial(run, "reference"), arrays)


def attention(start, stop, slots, heads=4, kv_heads=2, sizes=(6, 5), dtype=F32):
    def native(q, k, v):
        span = Span(start, stop, start)
        values, log_total = fastest_span_attention(q, k, v, span, Scoring(), None, dense=True)
        return values, jnp.where(log_total > -1e20, log_total, 0)

    def oracle(q, k, v):
        k, v = (a.astype(F32).repeat(heads // kv_heads, 2) for a in (k, v))
        slot = np.arange(slots)
        visible = ((start[..., None] <= slot) & (slot < stop[..., None]))[:, :, None]
        weights = visible * jnp.exp(jnp.einsum("blhc,bshc->blhs", q, k) / sizes[0] ** 0.5)
        total = weights.sum(-1) + ~visible.any(-1)
        return jnp.einsum("blhs,bshc->blhc", weights, v) / total[..., None], jnp.log(total)

    keys = len(start), slots, kv_heads
    shapes = (*start.shape, heads, sizes[0]), (*keys, sizes[0]), (*keys, sizes[1])
    return Case(native, oracle, normal(*shapes, dtypes=(dtype,) * 3))


def from_stacked_caches(case):
    def native(q, k, v):
        return case.native(
            q, *(Slice(jnp.stack([-a, a, 2 * a], 1), jnp.int32(1), 1) for a in (k, v))
        )

    return case._replace(native=native)


def random_spans(batch, length, slots):
    """Some are empty, and some reach past the keys on either side."""
    rng = np.random.default_rng(0)
    start, stop = np.sort(rng.integers(-5, slots + 5, (2, batch, length)), 0)
    return start, np.where(rng.random(start.shape) < 0.15, start, stop), slots


def documents(*lengths, window=10**6):
    """Causal, and followed by more than a block of padding."""
    firsts = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)
    stop = np.arange(len(firsts)) + 1
    start, stop = (np.pad(a, (0, 100))[None] for a in (np.maximum(firsts, stop - window), stop))
    return start, stop, start.shape[1]


def one_of_stacked(x, stacked):
    return project(x, Weight(Slice(stacked, jnp.int32(2))))


def projection(shape, outputs, transposed=False, dtypes=(F32, F32)):
    def oracle(x, w):
        return x.astype(F32) @ (w.T if transposed else w).astype(x.dtype).astype(F32)

    matrix = (outputs, shape[-1]) if transposed else (shape[-1], outputs)
    native = partial(project, transposed=transposed, dtype=F32)
    return Case(native, oracle, normal(shape, matrix, dtypes=dtypes))


def rms_norm(shape, dtype=F32):
    def oracle(x, scale):
        return x / jnp.sqrt((x.astype(F32) ** 2).mean(-1, keepdims=True) + 0.1) * scale

    native = partial(rows.rms_norm, epsilon=0.1)
    return Case(native, oracle, normal(shape, shape[-1:], dtypes=(dtype, F32)))


def rope(shape, dtype=F32):
    (angles,) = normal((*shape[:2], shape[3] // 2), scale=9)()

    def oracle(x):
        turned = jax.lax.complex(*jnp.split(x.astype(F32), 2, -1)) * np.exp(1j * angles[:, :, None])
        return jnp.concatenate([turned.real, turned.imag], -1).astype(x.dtype)

    return Case(lambda x: rows.rope(x, angles), oracle, normal(shape, dtypes=[dtype]))


def top_k(shape, k):
    return Case(lambda z: rows.top_k(z, k)[0], lambda z: jax.lax.top_k(z, k)[0], normal(shape))


HOT = np.where(np.arange(901)[:, None] % 9, 2, random_ids(901, 2, 4))


def delta(length, keys, values, decays=1):
    def arrays():
        q, k, v, state = normal(
            *((2, n, 2, c) for n, c in [(length, keys)] * 2 + [(length, values), (keys, values)]),
            dtypes=[F32] * 4,
        )()
        drawn = np.random.default_rng(1).random((2, length, 2, decays + 2), "f")
        beta, log_decay, starts = np.split(drawn, [1, -1], -1)
        controls = np.concatenate([beta, -(log_decay**8), starts < 0.03], -1)
        return q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, controls, state

    return Case(partial(delta_rule, chunk=8), partial(chunked_delta_rule, chunk=8), arrays)


def mixed_streams(dtype):
    def oracle(weights, *parts):
        return (weights @ jnp.concatenate(parts, -2).astype(F32)).astype(dtype)

    shapes = (3, 7, 2, 4), (3, 7, 3, 83), (3, 7, 1, 83)
    return Case(streams.mix_streams, oracle, normal(*shapes, dtypes=(F32, dtype, dtype)))


def chosen_keys(stacked):
    """Whole numbers, whose scores are exact and often tie."""
    start, stop, slots = random_spans(2, 9, 70)

    def arrays():
        drawn = normal((2, 9, 3, 5), (2, 9, 3), (2, slots, 5))()
        return [np.round(a).astype(a.dtype) for a in drawn]

    def native(q, w, keys):
        cache = Slice(jnp.stack([-keys, keys], 1), jnp.int32(1), 1) if stacked else keys
        return choose_keys(q, w, start, stop, cache, 20) + 0 * w[..., :1]

    def oracle(q, w, keys):
        products = jnp.einsum("blhc,bsc->blhs", q.astype(F32), keys.astype(F32)).clip(0)
        is_seen = (start[..., None] <= np.arange(slots)) & (np.arange(slots) < stop[..., None])
        costs = jnp.where(is_seen, -jnp.einsum("blh,blhs->bls", w, products), 1e9)
        order = jnp.argsort(costs + 1e-3 * np.arange(slots))[..., :20]
        return jnp.where(jnp.take_along_axis(is_seen, order, -1), order, -1) + 0 * w[..., :1]

    return Case(native, oracle, arrays)


def read_streams(dtype):
    def oracle(x, w, b):
        joined = x.reshape(3, 50, -1).astype(F32)
        logits = joined / jnp.sqrt((joined**2).mean(-1, keepdims=True) + 0.1) @ w + b
        read = jnp.einsum("bln,blnd->bld", jax.nn.sigmoid(logits[..., :2]), x.astype(F32))
        return streams.Reading(x, logits, read.astype(dtype))

    arrays = normal((3, 50, 2, 83), (166, 7), (7,), dtypes=(dtype, F32, F32), scale=0.2)
    return Case(partial(streams.read_streams, epsilon=0.1), oracle, arrays)


def sinkhorn():
    def oracle(logits):
        m = jax.nn.softmax(logits) + 0.01
        for axis in (-2, -1, -2, -1, -2):
            m /= m.sum(axis, keepdims=True) + 0.01
        return m

    return Case(partial(streams.sinkhorn, iterations=3, epsilon=0.01), oracle, normal((37, 3, 3)))


def biased_experts():
    ids, names = random_ids(30, 2, 3), ("x", "gates", "w_in", "w_gate", "w_out", "b_in", "b_gate")

    def on(backend, *arrays):
        named = dict(zip(names, arrays, strict=True))
        return expert_ffn(expert_ids=ids, **named, activation=ClampedSwiGLU(1), backend=backend)

    shapes = (30, 5), (30, 2), (3, 5, 19), (3, 5, 19), (3, 19, 5), (3, 19), (3, 19)
    return Case(
        partial(on, "native"),
        partial(on, "reference"),
        normal(*shapes, dtypes=[F32] * 7, scale=0.6),
    )


def grouped():
    ids = np.arange(2 * 37, dtype=np.int32).reshape(2, 37) ** 2 % 5 - 1
    return Case(
        lambda x, w: project_grouped(x, w, ids),
        lambda x, w: jnp.einsum("bli,blio->blo", x, w[ids]) * (ids >= 0)[..., None],
        normal((2, 37, 19), (4, 19, 7), dtypes=(F32, F32)),
    )


def packed(name, *shape):
    """The weight, and the floats that it stands for."""
    (floats,) = normal(shape, scale=shape[-2] ** -0.5)()
    weight = Weight(np.asarray(jax.jit(FORMATS[name].pack)(floats)), format=name)
    return weight, np.asarray(jax.jit(Weight.base)(weight))


def in_8_bits(x):
    groups = x.astype(F32).reshape(len(x), -1, 32)
    steps = abs(groups).max(-1, keepdims=True).clip(1e-30) / 127
    return x + jax.lax.stop_gradient((jnp.round(groups / steps) * steps).reshape(x.shape) - x)


def packed_projection(name, rows, inputs, outputs, dtype=F32):
    weight = cache(lambda: _eagerly(packed, name, inputs, outputs))
    return Case(
        lambda x: project(x, weight()[0]),
        lambda x: (in_8_bits(x) @ weight()[1]).astype(dtype),
        normal((rows, inputs), dtypes=[dtype]),
    )


def packed_experts():
    ids, shapes = (
        random_ids(9, 2, 3),
        (("int4", 3, 64, 32), ("int8", 3, 64, 32), ("mxfp4", 3, 32, 64)),
    )
    weights = cache(lambda: [_eagerly(packed, *shape) for shape in shapes])

    def native(x, gates):
        (w_in, _), (w_gate, _), (w_out, _) = weights()
        return expert_ffn(x, ids, gates, w_in, w_out, w_gate=w_gate, backend="native")

    def oracle(x, gates):
        y = 0
        for e, (w_in, w_gate, w_out) in enumerate(zip(*(w for _, w in weights()), strict=True)):
            hidden = jax.nn.silu(in_8_bits(x) @ w_gate) * (in_8_bits(x) @ w_in)
            y += in_8_bits((gates * (ids == e)).sum(1, keepdims=True) * hidden) @ w_out
        return y

    return Case(native, oracle, normal((9, 64), (9, 2)))


def adapted_experts(trains_base, rows):
    """`w_gate` has no adapter, and the last expert no row. The oracle adds the adapters in."""
    ids = random_ids(rows, 2, 3)
    matrices = (4, 19, 35), (4, 19, 35), (4, 35, 7), (4, 7, 19)
    halves = (4, 19, 3), (4, 3, 35), (4, 35, 1), (4, 1, 7), (4, 7, 17), (4, 17, 19)

    def on(backend, form, x, gates, *arrays):
        w_in, w_gate, *rest = arrays[:4] if trains_base else jax.lax.stop_gradient(arrays[:4])
        adapters = zip((w_in, *rest), arrays[4::2], arrays[5::2], strict=True)
        w_in, w_hidden, w_out = (form(Weight(w, (a, b))) for w, a, b in adapters)
        more = {"w_gate": w_gate, "w_hidden": [w_hidden], "backend": backend}
        return expert_ffn(x, ids, gates, w_in, w_out, **more)

    return Case(
        partial(on, "native", lambda weight: weight),
        partial(on, "reference", Weight.merged),
        normal((rows, 19), (rows, 2), *matrices, *halves, dtypes=[F32] * 12, scale=0.3),
    )


def table_rows():
    ids = np.array([[3, 0, 6], [-1, 3, 5]])
    return Case(
        partial(rows.take_rows, ids=ids), lambda table: table[ids], normal((7, 21), dtypes=[BF16])
    )


def _eagerly(f, *arguments):
    with ThreadPoolExecutor(1) as pool:  # Where no trace is under way.
        return pool.submit(f, *arguments).result()


CASES = {
    "8 bits": packed_projection("int8", 15, 288, 272),
    "4 bits": packed_projection("int4", 9, 96, 48),
    "4 bits of one row in bfloat16": packed_projection("int4", 1, 512, 528, BF16),
    "mxfp4": packed_projection("mxfp4", 7, 64, 48),
    "packed experts": packed_experts(),
    "adapters on frozen experts": adapted_experts(False, 700),
    "adapters on experts that train": adapted_experts(True, 9),
    "rows of a table": table_rows(),
    "a matrix for each token": grouped(),
    "experts with biases and a clamp": biased_experts(),
    "the delta rule": delta(37, 5, 19),
    "the delta rule, in several stretches of spans": delta(4200, 2, 3),
    "the delta rule with a decay for each channel": delta(37, 19, 5, decays=19),
    "mixed streams": mixed_streams(F32),
    "mixed streams in bfloat16": mixed_streams(BF16),
    "an indexer's keys": chosen_keys(stacked=False),
    "an indexer's keys in a stacked cache": chosen_keys(stacked=True),
    "read streams": read_streams(F32),
    "read streams in bfloat16": read_streams(BF16),
    "sinkhorn": sinkhorn(),
    "a hot expert": experts(HOT, 4, 67, (131,)),
    "a hot expert in bfloat16": experts(HOT[:501], 4, 67, (35,), dtypes=(BF16, F32)),
    "deep experts": experts(random_ids(45, 3, 5), 5, 17, (33, 5, 18), activation="gelu"),
    "plain experts": experts(random_ids(45, 1, 3), 3, 300, (7,), False, "gelu_tanh"),
    "no expert at all": experts(np.full((3, 2), -1), 2, 5, (3,), activation="relu"),
    "decoding": experts(np.array([[3, 1]]), 5, 259, (270,), activation="relu2"),
    "decoding in bfloat16": experts(random_ids(7, 2, 3), 3, 131, (65,), dtypes=(BF16, BF16)),
    "bfloat16 weights": experts(random_ids(7, 2, 3), 3, 33, (65,), dtypes=(F32, BF16)),
    "any spans": attention(*random_spans(2, 53, 301)),
    "packed documents": attention(*documents(3, 300, 70), heads=2, kv_heads=1, sizes=(17, 65)),
    "a window in bfloat16": attention(*documents(330, window=21), sizes=(7, 9), dtype=BF16),
    "one query": attention(*random_spans(3, 1, 530), sizes=(32, 32)),
    "one layer's KV cache": from_stacked_caches(attention(*random_spans(3, 2, 21))),
    "a projection": projection((3, 267, 261), 70),
    "a projection whose rows alias": projection((50, 128), 128),
    "logits": projection((30, 37), 515, transposed=True),
    "logits in bfloat16": projection((3, 531), 67, True, (BF16, BF16)),
    "one layer's projection": Case(
        one_of_stacked, lambda x, w: x @ w[2], normal((5, 19), (3, 19, 21), dtypes=(F32, F32))
    ),
    "one row": projection((515,), 259),
    "rms norm": rms_norm((3, 150, 70)),
    "rms norm in bfloat16": rms_norm((5, 7), BF16),
    "rope": rope((2, 90, 3, 38)),
    "rope in bfloat16": rope((2, 3, 1, 2), BF16),
    "softmax": Case(rows.softmax, jax.nn.softmax, normal((400, 37), scale=20)),
    "logsumexp": Case(rows.logsumexp, partial(jax.nn.logsumexp, axis=-1), normal((9, 3, 531))),
    "top k": top_k((200, 37), 5),
    "top k of all": top_k((2, 3), 3),
}
