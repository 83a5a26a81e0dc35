"""Scanning and rematerialisation change how a stack is computed, and nothing else."""

import asyncio
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_transformer as moe
from moe_transformer import register
from moe_transformer.core.sharding import make_mesh
from moe_transformer.core.tasks import Task
from moe_transformer.decoding import cached
from moe_transformer.layers import Layer, Stats
from moe_transformer.models import abstract_model, build_model
from moe_transformer.models import by_layer as by_layer_module
from moe_transformer.models.by_layer import LayerPaths
from moe_transformer.models.stacking import find_repeats
from moe_transformer.runs import checkpoint_writer
from moe_transformer.training.trainer import Trainer
from tests.bodies import orders
from tests.tiny import by_layer, curve, pack, tiny

BATCH = pack(*([range(1, 1 + n), range(3, 8)] for n in range(1, 9)), length=16)


@pytest.mark.parametrize(
    ("blocks", "runs"),
    [
        ("abab", "a b a b"),
        ("tababababc", "t ab,ab,ab,ab c"),
        ("aaabaaabaaab", "aaab,aaab,aaab"),
        ("aaabbb", "a,a,a b,b,b"),
        ("abababa", "ab,ab,ab a"),
    ],
)
def test_finding_repeats(blocks, runs):
    found = (",".join(blocks[r.start : r.stop] for r in run) for run in find_repeats(blocks, 3))
    assert " ".join(found) == runs


class Tally(Layer):
    """Has a variable that training updates, to a value of its own in each repeat."""

    def __init__(self, config, width, rngs):
        self.total = nnx.Variable(jnp.zeros(()))

    def __call__(self, x, context, state=None):
        self.total[...] += x.mean()
        return x, state, Stats()


@pytest.mark.parametrize(
    "optimizer",
    ["adamw", *(pytest.param(o, marks=pytest.mark.slow) for o in ("adafactor", "muon", "sgd"))],
)
def test_the_state_and_the_statistics_after_two_steps_are_the_same(monkeypatch, optimizer):
    monkeypatch.setitem(register.layer.plug_ins, "tally", Tally)
    layers = {"model.layers": "timing,(global+tally,moe)*2,ffn*3", "train.optimizer": optimizer}

    def after(method, mesh):
        trainer = Trainer(tiny(layers | {"model": method, "train.epsilon": 1}), 11, make_mesh(mesh))
        state = trainer.init()
        for done in range(2):
            state, stats = trainer.step(state, BATCH, done)
        assert jax.tree.structure(state) == jax.tree.structure(trainer.layout)
        with jax.set_mesh(trainer.mesh):
            outputs = jax.jit(lambda model: model(BATCH)[0])(trainer.model(state.weights))
        return jax.device_get((by_layer(trainer, state), stats, outputs))

    right = after({}, "data=1")
    weights = right[0].weights
    assert 0 != weights["decoder/tally_0/total"] != weights["decoder/tally_1/total"] != 0
    remat, mesh = ("full", "fsdp=2") if optimizer == "adamw" else ("dots", "data=1")
    ours = after({"scan_repeats": 2, "remat": remat}, mesh)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-5), ours, right)


def lowered(settings):
    return Trainer(tiny(settings), 11, make_mesh("data=1")).lower()


def test_a_deeper_stack_has_no_more_to_compile():
    def lines(depth):
        return lowered({"model.layers": f"(global,ffn)*{depth}"}).as_text().count("\n")

    assert lines(5) == lines(12)


def test_decoding_stacked_layers_gives_the_full_pass_of_unstacked_ones(monkeypatch):
    monkeypatch.setitem(register.layer.plug_ins, "widens", Widens)
    settings = {
        "model.layers": "(global,moe,local[window=3],lstm)*2,widens*2",
        "moe.capacity_factor": 1,
    }
    model = build_model(tiny(settings | {"model.scan_repeats": 2}), 11)
    batch = pack([range(1, 9)], [range(3, 11)], length=8)

    @jax.jit
    def in_pieces(model):
        state, pieces = model.init_state(batch, 8), []
        for part in (slice(7), slice(7, 8)):
            x, state, _ = model({name: a[:, part] for name, a in batch.items()}, state)
            pieces.append(x)
        return jnp.concatenate(pieces, 1)

    whole = jax.jit(lambda model: model(batch)[0])(build_model(tiny(settings), 11))
    np.testing.assert_allclose(in_pieces(model), whole, atol=1e-5)


def test_decoding_neither_grows_with_depth_nor_copies_a_layers_weights_or_kv_cache():
    def text(depth):
        config = tiny({"model.layers": f"(global,moe)*{depth}", "moe.hidden_sizes": 24})
        prompts = pack([[1]], length=4) | {"task": Task()}
        model = abstract_model(config, 11)
        slots = cached.prefill.eval_shape(model, prompts, max_length=40)
        return cached.step.lower(model, Task(), slots, orders(1)).compile().as_text()

    assert (shallow := text(5)).count(" = ") * 1.02 > text(30).count(" = ")
    assert "f32[5,4,16,24]" in shallow
    assert len(re.findall(r"f32\[1,5,40,2,8\]\S* copy\(", shallow)) <= 2
    for one_layer in ("4,16,24", "16,16", "1,40,2,8"):
        assert f"f32[{one_layer}]" not in shallow and f"f32[1,{one_layer}]" not in shallow


def test_the_stack_inside_a_wrapper_is_stacked_too(monkeypatch):
    monkeypatch.setitem(
        register.layer.plug_ins,
        "mine",
        type("Mine", (Layer,), {"wraps": True, "__module__": "mine"}),
    )
    config = tiny({"model.layers": "mine(ffn*5),reversible(ffn*5)"})
    found = LayerPaths(abstract_model(config, 11)).repeats
    assert {path.split("/")[1] for path in found} == {"mine_0", "reversible_0"}


def test_repeats_of_another_dtype_are_stacked_apart():
    config = tiny({"model.layers": "ffn*7", "rules.dtype.ffn_[01]/": "bfloat16"})
    found = LayerPaths(abstract_model(config, 11)).repeats
    assert found["decoder/ffn_2/w_in"] == [f"decoder/ffn_{i}/w_in" for i in range(2, 7)]


def test_a_layer_of_a_loaded_run_is_a_view_that_takes_edits(tmp_path, corpus):
    config = tiny({"model.layers": "ffn*3", "model.scan_repeats": 2})
    moe.train(config, tmp_path / "run", problem="text_file", data=corpus, steps=1, mesh="data=1")
    stacked = moe.load(tmp_path / "run", mesh="data=1")
    apart = moe.load(tmp_path / "run", settings={"model.scan_repeats": 9}, mesh="data=1")
    before = moe.evaluate(stacked)["loss"]
    for run in (stacked, apart):
        decoder = run.model.decoder
        nnx.clone(decoder.ffn_0).w_out[...] = jnp.zeros((16, 16))
        decoder.ffn_1.w_out = nnx.Param(jnp.ones((16, 16)))
        earlier_view = decoder.ffn_2
        decoder.ffn_2.w_in[3] = 7.0
        earlier_view.w_in[4] = -7.0
        nnx.update(decoder.ffn_0, jax.tree.map(lambda a: 3 * a, nnx.state(decoder.ffn_0)))
        nnx.update(decoder.ffn_1_pre, {"norm": {"scale": jnp.arange(16.0)}})
        decoder.ffn_1.w_in.copy_from(decoder.ffn_2.w_in)
        decoder.ffn_2_pre.norm.scale[...] *= 2
    assert LayerPaths(stacked.model).repeats and not LayerPaths(apart.model).repeats
    after = moe.evaluate(stacked)["loss"]
    assert after == pytest.approx(moe.evaluate(apart)["loss"]) and after != pytest.approx(before)
    moe.fork(stacked, tmp_path / "fork")
    assert moe.evaluate(moe.load(tmp_path / "fork", mesh="data=1"))["loss"] == pytest.approx(after)


def test_what_stacked_layers_share_cannot_be_changed_in_one_of_them():
    decoder = abstract_model(tiny({"model.layers": "moe*5"}), 11).decoder
    assert decoder.moe_3.w_in.shape == (4, 16, 16) and not hasattr(decoder, "moe_5")
    for module, name in ((decoder, "moe_3"), (decoder.moe_3.router, "masked")):
        with pytest.raises(moe.UserError, match=r"model\.scan_repeats"):
            setattr(module, name, (0,))


def test_checkpoints_pass_between_stacked_layers_and_others_a_few_arrays_at_a_time(
    tmp_path, corpus, monkeypatch
):
    for module in (by_layer_module, checkpoint_writer):
        monkeypatch.setattr(module, "BATCH_BYTES", 4000)

    def train(folder, scan_repeats, steps):
        config = tiny({"model.layers": "ffn*3", "train.ema_decay": 0.5, "train.eval_batches": 1})
        config = config.override({"model.scan_repeats": scan_repeats})
        moe.train(config, folder, problem="text_file", data=corpus, steps=steps, mesh="fsdp=2")
        return [curve(folder)[-1][key] for key in ("train/loss", "train/grad_norm", "eval/loss")]

    for steps, scan_repeats in enumerate((2, 9, 2), 1):
        last = train(tmp_path / "mixed", scan_repeats, steps)
    assert last == pytest.approx(train(tmp_path / "apart", 9, 3), rel=1e-4)


class Widens(Layer):
    """A running sum, whose state has another dtype once it has seen a token."""

    def init_state(self, context, max_length, dtype):
        return jnp.zeros((len(context.positions), 1, 16), jnp.bfloat16)

    def __call__(self, x, context, state=None):
        sums = x.cumsum(1) + (0 if state is None else state)
        return sums, sums[:, -1:], Stats()


def test_rematerialisation_saves_memory():
    def temporaries(remat):
        settings = {"model.layers": "ffn*8", "ffn.hidden_size": 256, "model.remat": remat}
        return lowered(settings).compile().memory_analysis().temp_size_in_bytes

    assert temporaries("full") < temporaries("dots") < temporaries("none")


def test_a_bfloat16_cache_inside_a_wrapper_decodes_the_same_when_stacked():
    def decoded(repeats):
        settings = {"layers": "(mod(global),ffn)*2", "dtype": "bfloat16", "scan_repeats": repeats}
        model, batch = build_model(tiny({"model": settings}), 11), pack([range(1, 6)], length=5)
        return cached.prefill(model, batch | {"task": Task()}, max_length=8).logits_BxV

    np.testing.assert_allclose(decoded(2), decoded(9), atol=0.05)


def test_no_two_threads_of_a_save_share_one_of_orbaxs_locks(tmp_path, corpus, monkeypatch):
    """They are asyncio's, and a save fails now and then if two event loops meet in one."""
    from orbax.checkpoint._src.serialization.limits import LimitInFlightBytes

    loops, wait = {}, LimitInFlightBytes.wait_for_bytes

    async def noted(limiter, size):
        loops.setdefault(limiter, set()).add(asyncio.get_running_loop())
        await wait(limiter, size)

    monkeypatch.setattr(LimitInFlightBytes, "wait_for_bytes", noted)
    config = tiny({"model.layers": "ffn*3", "model.scan_repeats": 2})
    moe.train(config, tmp_path, problem="text_file", data=corpus, steps=1, mesh="data=1")
    assert max(map(len, loops.values())) == 1
