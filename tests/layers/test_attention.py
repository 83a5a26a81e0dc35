"""What the checker's promises and the reference vectors leave open."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_transformer as moe
from moe_transformer import Experiment, register
from moe_transformer.core.parameters import arrays, with_arrays
from moe_transformer.kernels import choice
from moe_transformer.kernels.attention import fused
from moe_transformer.kernels.linear import project_grouped
from moe_transformer.models import Stack
from moe_transformer.routing import LinearRouter, Routing
from tests.reference.vectors import whole
from tests.tiny import TINY

WIDTH = 8


def build(kind, **attention):
    config = Experiment({"attention": {"num_heads": 2, "tile": 4} | attention})
    stack = Stack(config, WIDTH, nnx.Rngs(0), kind)
    return getattr(stack, stack.blocks[0][0])


def like(kind, other, **attention):
    return with_arrays(build(kind, **attention), arrays(other))


def inputs(length, rows=2):
    return np.random.default_rng(0).standard_normal((rows, length, WIDTH), np.float32)


def run(layer, x, **fields):
    return np.asarray(jax.jit(lambda layer, x: layer(x, whole(x, **fields))[0])(layer, x))


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def by_hand(layer, x, visible=None, head=lambda a, name: a, bound=lambda z: z, sink=-np.inf):
    """Causal attention in NumPy for one row, without rotation."""
    w = {name: np.asarray(a) for name, a in arrays(layer).items()}
    q, k, v = ((x @ w[f"w_{name}"]).reshape(len(x), 2, -1) for name in "qkv")
    logits = bound(np.einsum("lhc,shc->lhs", head(q, "q"), head(k, "k")) / q.shape[-1] ** 0.5)
    weights = np.exp(logits) * np.tri(len(x))[:, None] * (1 if visible is None else visible)
    total = weights.sum(-1) + np.exp(sink)
    y = np.einsum("lhs,shc->lhc", weights, v) / np.where(total > 0, total, 1)[..., None]
    return y.reshape(len(x), -1) @ w["w_o"]


def test_grouped_heads_equal_full_heads_with_repeated_weights():
    grouped = build("global", num_heads=4, num_kv_heads=2)
    weights = arrays(grouped)
    for name in ("w_k", "w_v"):
        weights[name] = weights[name].reshape(WIDTH, 2, 2).repeat(2, axis=1).reshape(WIDTH, WIDTH)
    full = with_arrays(build("global", num_heads=4), weights)
    close(run(grouped, inputs(5)), run(full, inputs(5)))


@pytest.mark.parametrize(("mode", "sink"), [("dense", "zero"), ("blockwise", "learned")])
def test_softcap_sink_and_qk_norm(mode, sink):
    layer = build("global", mode=mode, rotary=False, softcap=1.5, sink=sink, qk_norm=True)
    scales = {"q": np.array([1, 2, 3, 4.0]), "k": np.array([0.5, -1, 1, 2])}
    layer.q_norm.scale[...], layer.k_norm.scale[...] = map(jnp.array, scales.values())
    logit = np.array([1.0, -2.0]) if sink == "learned" else 0
    if sink == "learned":
        layer.sink[...] = jnp.array(logit)

    def normed(a, name):
        return scales[name] * a / np.sqrt((a**2).mean(-1, keepdims=True) + 1e-6)

    x = inputs(9)
    right = by_hand(layer, x[0], head=normed, bound=lambda z: 1.5 * np.tanh(z / 1.5), sink=logit)
    close(run(layer, x)[0], right)


@pytest.mark.parametrize(
    ("band", "tile", "lengths"),
    [("window=4", 2, (3, 4, 5, 9)), ("window=64,band=block", 64, (1, 63, 65, 130))],
)
def test_local_equals_its_mask(band, tile, lengths):
    local = build(f"local[{band}]", tile=tile, rotary=False)
    for length in lengths:
        x, (t, j) = inputs(length), np.indices((length, length))
        visible = j >= t // 64 * 64 - 64 if "block" in band else j > t - 4
        close(run(local, x)[0], by_hand(local, x[0], visible[:, None]))


@pytest.mark.parametrize("band", ["window=3", "window=3,flange=1", "window=3,band=block"])
def test_unmasked_local_equals_pseudolocal(band):
    local = build(f"local[{band}]")
    oracle = like(f"pseudolocal[{band}]", local)
    close(run(local, inputs(14), causal=False), run(oracle, inputs(14), causal=False))


def test_glocal_has_a_global_head_and_a_local_one():
    layer, x = build("glocal[window=3]", rotary=False), inputs(9)
    t, j = np.indices((9, 9))
    close(run(layer, x)[0], by_hand(layer, x[0], np.stack([j >= 0, j > t - 3], 1)))


@pytest.mark.parametrize("causal", [True, False])
def test_local_2d_sees_its_block_and_flanges(causal):
    """The blocks overhang both edges, and the flanges are deeper than a block."""
    layer = build("local_2d[block_height=2,block_width=2,flange_height=3,flange_width=1]")
    pixels = sorted(np.ndindex(7, 5), key=lambda p: (p[0] // 2, p[1] // 2, p))
    rows, columns = np.array(pixels).T
    down, across = rows - rows[:, None] // 2 * 2, columns - columns[:, None] // 2 * 2
    right = (down >= -3) & (down < 2 + 3) & (across >= -1) & (across < 2 + 1)
    right &= np.tri(35, dtype=bool) | (not causal)
    q = np.zeros((1, 35, 2, 4), np.float32)
    v = np.broadcast_to(np.eye(35, dtype=np.float32)[:, None], (1, 35, 2, 35))
    attend = jax.jit(
        lambda: layer.attend(q, q, v, whole(q, causal=causal, image_shape=(7, 5)), None)
    )
    np.testing.assert_array_equal(attend()[0].values[0, :, 0] > 0, right)


def test_an_incomplete_block_is_not_seen_and_a_query_with_no_key_gives_zero():
    layer, x = build("compressed[factor=4,reduction=mean]"), inputs(7)
    y = run(layer, x)
    assert not y[:, :3].any() and y[:, 3:].all()
    x[:, 4:6] += 1
    close(run(layer, x)[:, 6], y[:, 6])


def test_each_hash_round_counts_a_key_once():
    layer, x = build("lsh[num_buckets=4,rounds=3]", rotary=False), inputs(20)
    q, k = (layer.buckets((x[0] @ w[...]).reshape(20, 2, -1)) for w in (layer.w_q, layer.w_k))
    collisions = np.asarray(q[:, :, None] == k.swapaxes(0, 1)).sum(-1)
    assert set(collisions.flat) == {0, 1, 2, 3}
    close(run(layer, x)[0], by_hand(layer, x[0], collisions))


def test_only_the_classic_truncation_goes_silent():
    x = inputs(60)
    assert run(build("lsh[num_buckets=2,capacity=3]"), x).all()
    assert not run(build("lsh[num_buckets=2,capacity=3,keep=earliest]"), x)[:, 40:].any()


def test_grouped_linear_uses_each_row_s_matrix():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((37, 4), np.float32), rng.standard_normal((3, 4, 5), np.float32)
    linear = jax.jit(lambda x, ids, w: project_grouped(x, w, ids))
    for ids in (rng.integers(-1, 3, 37), np.full(37, 2), np.full(37, -1)):
        close(
            linear(x[None], ids[None], w)[0],
            np.einsum("ti,tio->to", x, w[ids]) * (ids >= 0)[:, None],
        )


SPARSE = ["global[mode=blockwise]", "local", "compressed", "lsh[capacity=64]", "lsh", "grouped"]
SPARSE += ["lsh[capacity=8,keep=earliest,num_buckets=1024]"]


@pytest.mark.parametrize("kind", [*SPARSE, "expert_attention", "local_2d", "glocal", "cross"])
def test_neither_pass_holds_a_score_matrix(kind):
    layer, length = build(kind, tile=128), 2**15

    def loss(x):
        y, _, stats = layer(x, whole(x, memory=x, memory_segments=whole(x).segments))
        return y.sum() + sum(stats.losses.values())

    def sizes(jaxpr):
        yield from (getattr(v.aval, "size", 0) for eqn in jaxpr.eqns for v in eqn.outvars)
        for eqn in jaxpr.eqns:
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from sizes(inner)

    program = jax.make_jaxpr(jax.grad(loss))(jax.ShapeDtypeStruct((1, length, WIDTH), "float32"))
    assert length < max(sizes(program.jaxpr)) < length**2 / 64


def test_the_ring_buffer_does_not_grow_and_the_compressed_cache_is_short():
    def slots(kind):
        return build(kind).init_state(whole(inputs(1)), 1000, "float32")

    assert slots("local[window=4]")[0].shape[1] == 4
    assert slots("local[window=4,band=block]")[0].shape[1] == 8
    assert slots("compressed[factor=4]")[0][0].shape[1] == 251


def test_cross_reads_the_memory_only_when_its_state_is_made():
    layer, x = build("cross"), inputs(3)
    context = whole(x, memory=inputs(5), memory_segments=np.ones((2, 5), int))
    state = layer.init_state(context, 3, "float32")
    close(layer(x, whole(x), state)[0], layer(x, context)[0])


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("glocal[num_heads=1]", "attention.num_heads=1 is odd"),
        ("lsh[num_buckets=6]", "power of two"),
        ("lsh[keep=earliest]", "needs lsh.capacity"),
        ("grouped[num_groups=1]", "density=2.0 is above"),
        ("grouped[query_capacity=4]", "needs grouped.keep=earliest"),
        ("expert_attention[k=9]", "expert_attention.k=9 is above"),
        ("local_2d[block_width=1,flange_width=5]", "at most 4 blocks"),
        ("global[mode=fused]", "needs a TPU"),
        ("global[mode=fused,softcap=5]", "has no attention.softcap"),
        ("cross", "this stack has none"),
    ],
)
def test_refusals(kind, message):
    with pytest.raises(moe.UserError, match=message):
        run(build(kind), inputs(3))


def test_a_fused_kernel_is_used_only_if_it_passes_its_self_test(monkeypatch, caplog):
    def sound(*arguments):
        return fused.cudnn(*arguments, implementation="xla")

    def ignores_documents(q, k, v, segments, band):
        return sound(q, k, v, 0 * segments, band)

    x, local = inputs(9), "local[window=3]"
    right, right_nearby = run(build("global"), x), run(build(local), x)
    for kernel, name in ((sound, "sound attention"), (ignores_documents, None)):
        monkeypatch.setitem(fused.KERNELS, kernel.__name__, kernel)
        monkeypatch.setattr(fused, "available", lambda *_, kernel=kernel, **__: [kernel.__name__])
        layer = build("global")
        assert layer.choose_kernel("float32") == name
        close(run(layer, x), right)
        assert build(local).choose_kernel("float32") == name
        close(run(build(local), x), right_nearby)
    assert "FAILED ITS SELF-TEST" in caplog.text
    choice._warn_once.cache_clear()
    with pytest.raises(moe.TrainingError, match="disagrees with the reference"):
        build("global[mode=fused]").choose_kernel("float32")


def test_a_kind_may_scale_its_queries_and_name_a_weight_projection():
    class Hot(register.layer["global"]):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.query_scale, self.projection = 8, nnx.Param(np.ones(1))

    arguments = inputs(3), np.arange(3)[None]
    hot, plain = (k(Experiment(), WIDTH, nnx.Rngs(0)) for k in (Hot, register.layer["global"]))
    close(hot.queries(*arguments), 8 * plain.queries(*arguments))


def test_a_kind_keeps_the_block_sizes_of_its_class():
    class Mine(register.layer["global"]):
        block_sizes = (32,)

    assert Mine(Experiment(), WIDTH, nnx.Rngs(0)).block_sizes == (32, 128)


def test_attention_experts_cache_every_column_that_a_router_returns(monkeypatch):
    class Threshold(LinearRouter):
        def __call__(self, x, context):
            logits = self.logits(x)
            return Routing(jnp.where(logits > 0, jnp.arange(4), -1), logits, logits)

    monkeypatch.setitem(register.router.plug_ins, "threshold", Threshold)
    layer, x = build("expert_attention[router=threshold,num_experts=4,k=2]"), inputs(6)
    state = layer.init_state(whole(x), 6, "float32")
    close(jax.jit(lambda: layer(x, whole(x), state)[0])(), run(layer, x))


def test_the_hybrid_keeps_its_hash_vectors_and_decodes_alike_in_any_batch(tmp_path, corpus):
    sizes = {"local.window": 4, "lsh.capacity": 4, "train.seq_len": 32, "data.tokenizer": "bytes"}
    config = moe.hparams("attention_lm_moe_hybrid")
    config = config.override(TINY | sizes | {"model.layers": "local,compressed,lsh"})
    trained = moe.train(config, tmp_path, problem="text_file", data=corpus, steps=30, mesh="data=1")
    loaded = moe.load(tmp_path, settings={"train.seed": 1}, mesh="data=1")
    vectors = (one.model.decoder.lsh_0.hash_vectors[...] for one in (trained, loaded))
    np.testing.assert_array_equal(*vectors)

    def greedy(*prompts):
        return moe.generate(loaded, prompts, temperature=0, max_new_tokens=8)

    short, long = "the", "a dog sat on the"
    first, second = greedy(short, long)
    assert first and greedy(short, long) == [first, second]
    assert greedy(short, short) == [first, first]


def test_latent_attention_caches_only_the_latent_and_the_rotary_key():
    layer = build("mla[kv_rank=6,rotary_size=4]")
    (cache,) = jax.tree.leaves(layer.init_state(whole(inputs(5)), 9, "float32"))
    assert cache.size == 2 * 9 * (6 + 4)
