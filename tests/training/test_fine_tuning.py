"""LoRA and distillation."""

import shutil
import types

import jax
import ml_dtypes
import numpy as np
import pytest
import scipy.special
from flax import nnx

import moe_transformer as moe
from moe_transformer.core.parameters import arrays, with_arrays
from moe_transformer.core.sharding import make_mesh
from moe_transformer.models import build_model
from moe_transformer.runs import checkpoint_writer, read_metrics
from moe_transformer.runs.checkpoints import saved_steps, stored_form
from moe_transformer.runs.record import read_record
from moe_transformer.training import loop, run_setup
from moe_transformer.training.trainer import Trainer
from tests.interop import stored
from tests.tiny import curve, gradients, pack, tiny

BATCH = pack([range(1, 11), range(2, 7)], [[4, 2, 9]], length=16)
LORA = {"lora.rank": 2, "lora.alpha": 6}


def test_adapters_give_the_merged_matrices_outputs_and_gradients():
    layers = "mla,global[bias=all],gated_delta,moe[bias=yes,shared_size=4],ffn[blocks=2],lstm"
    plain = tiny({"model.layers": layers})
    model = build_model(plain.override(LORA | {"lora.targets": "w_, embedding"}), 11)
    base, rng = build_model(plain, 11), np.random.default_rng(0)
    values = arrays(model)
    assert all((values[path] == array).all() for path, array in arrays(base).items())
    adapters = {
        p: rng.normal(0, 0.2, a.shape).astype("f") for p, a in values.items() if "lora" in p
    }

    def apart(adapters):
        own = with_arrays(model, values | adapters)
        return own.logits(own(BATCH)[0]).var()

    def merged(adapters):
        paths = [p.removesuffix("/lora_a") for p in adapters if p.endswith("/lora_a")]
        sums = {p: values[p] + 3 * adapters[f"{p}/lora_a"] @ adapters[f"{p}/lora_b"] for p in paths}
        own = with_arrays(base, values | sums)
        return own.logits(own(BATCH)[0]).var()

    found, wanted = (jax.jit(jax.value_and_grad(f))(adapters) for f in (apart, merged))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 2e-3, 1e-5), found, wanted)


@pytest.mark.slow
def test_the_adapters_gradients_are_the_same_on_a_mesh():
    config = tiny(
        LORA | {"train.batch_size": 4, "model.layers": "(global,moe)*2", "model.scan_repeats": 2}
    )
    batch = pack(*[[range(1, 11)], [[4, 2, 9]]] * 2, length=16)
    one, many = (
        gradients(Trainer(config, 11, make_mesh(m)), batch)[0]
        for m in ("data=1", "expert=2,tensor=2")
    )
    assert all("lora" in path for path in one) and any(map(np.any, one.values()))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-6), one, many)


def test_a_lora_run_keeps_its_base_once_and_resumes_forks_and_exports(imported, corpus, tmp_path):
    base = moe.load(imported("mixtral"), mesh="data=1")
    train = {"steps": 4, "batch_size": 2, "seq_len": 16, "learning_rate": 0.02, "log_every": 1}
    config = base.config.override(
        LORA | {"train": train | {"checkpoint_every": 1, "keep_checkpoints": 1}}
    )
    data = {"problem": "text_file", "data": corpus, "mesh": "data=1"}
    whole, cut = (shutil.copytree(base.directory, tmp_path / name) for name in ("whole", "cut"))
    run = moe.train(config, whole, **data)
    moe.train(config, cut, steps=2, **data)
    moe.fork(cut, tmp_path / "fork")
    shutil.rmtree(cut)
    moe.train(config, tmp_path / "fork", mesh="data=1")
    assert curve(tmp_path / "fork")[-1] == curve(whole)[-1] and saved_steps(whole) == [0, 4]
    assert all("lora" in path or "trained_k" in path for path in stored_form(whole, 4, "trained"))
    frozen = arrays(run.model)
    assert frozen["decoder/moe_0/w_in"].dtype == ml_dtypes.bfloat16
    assert all((frozen[path] == array).all() for path, array in arrays(base.model).items())

    ids = np.arange(3, 12)
    first, last = (stored.logits(moe.load(whole, step=step, mesh="data=1"), ids) for step in (0, 4))
    np.testing.assert_allclose(first, stored.logits(base, ids), atol=1e-5)
    moe.export_hf(whole, tmp_path / "out")
    moe.import_hf(tmp_path / "out", tmp_path / "back")
    np.testing.assert_allclose(
        stored.logits(moe.load(tmp_path / "back", mesh="data=1"), ids), last, atol=1e-4
    )
    assert np.abs(last - first).max() > 0.1
    shutil.rmtree(whole / "checkpoints/0")
    with pytest.raises(moe.UserError, match="frozen weights are in an earlier checkpoint"):
        moe.load(whole)


@pytest.mark.slow
def test_what_lora_learned_outlasts_averaging_warm_starts_and_thawing(imported, corpus, tmp_path):
    base, ids = moe.load(imported("llama"), mesh="data=1"), np.arange(3, 12)
    train = {"steps": 2, "batch_size": 2, "seq_len": 16, "learning_rate": 0.05}
    config = base.config.override(LORA | {"train": train | {"checkpoint_every": 1}})
    data = {"problem": "text_file", "data": corpus, "mesh": "data=1"}
    folder = shutil.copytree(base.directory, tmp_path / "run")
    tuned = stored.logits(moe.train(config, folder, **data), ids)

    moe.average(folder, tmp_path / "mean")
    assert read_record(tmp_path / "mean").origin["averaged"]["steps"] == [1, 2]
    with pytest.raises(moe.UserError, match="step 0 is from before"):
        moe.average(folder, tmp_path / "all", last=3)
    mean, *each = (
        moe.load(*place, mesh="data=1").model.decoder.global_0.w_q[...]
        for place in ([tmp_path / "mean"], [moe.load(folder, step=1)], [folder])
    )
    np.testing.assert_allclose(mean, (each[0] + each[1]) / 2, atol=1e-6)
    warm = {"lora.rank": 0, "rules.warm_start": {".": str(folder)}, "train.learning_rate": 1e-12}
    started = moe.train(config.override(warm), tmp_path / "warm", **data)
    np.testing.assert_allclose(stored.logits(started, ids), tuned, atol=1e-4)

    thawed = {"rules.freeze": {".": False}, "train.steps": 3, "train.keep_checkpoints": 2}
    moe.train(config.override(thawed), folder, mesh="data=1")
    np.testing.assert_allclose(
        stored.logits(moe.load(folder, step=2, mesh="data=1"), ids), tuned, atol=1e-4
    )


def test_an_imported_model_is_evaluated_on_pairs_before_any_training(imported):
    run = moe.load(imported("llama"), mesh="data=1", settings={"generated.max_length": 2})
    assert moe.evaluate(run, problem="copy", beam=1)["loss"] > 0


def test_a_dense_student_learns_from_its_teachers_probabilities(
    trained, corpus, imported, tmp_path
):
    settings = {"model.layers": "ffn", "model.dropout": 0, "train.objective": "distill"}
    settings |= {"distill": {"teacher": str(trained.directory), "weight": 0.75, "temperature": 2}}
    config = tiny(settings | {"train.batch_size": 2, "train.steps": 20})
    trainer = Trainer(config, 257, make_mesh("data=1"))
    _, stats = gradients(trainer, BATCH)
    ours, theirs = (
        scipy.special.softmax(jax.jit(lambda m: m.logits(m(BATCH)[0]))(model) / 2, -1)
        for model in (trainer.model(trainer.init().weights), trained.model)
    )
    kl = scipy.special.rel_entr(theirs, ours).sum(-1)[BATCH["weights"] > 0].mean()
    total = stats.means["loss"] + stats.losses["distill"]
    assert total == pytest.approx(0.25 * stats.means["loss"] + 0.75 * 4 * kl, rel=1e-4)

    data = {"problem": "text_file", "data": corpus, "mesh": "data=1"}
    moe.train(config, tmp_path / "student", **data)
    first, *_, last = (row["train/distill_kl"] for row in read_metrics(tmp_path / "student"))
    assert last < 0.8 * first
    with pytest.raises(moe.UserError, match="has another tokenizer"):
        moe.train(
            config.override({"distill.teacher": str(imported("llama"))}), tmp_path / "other", **data
        )


def test_a_student_keeps_the_teacher_that_it_began_with(trained, corpus, tmp_path):
    teacher = shutil.copytree(trained.directory, tmp_path / "teacher")
    newest = shutil.move(teacher / "checkpoints/60", tmp_path / "later")
    settings = {"model.layers": "ffn", "model.dropout": 0, "train.objective": "distill"}
    settings |= {"distill": {"teacher": str(teacher), "weight": 0.75, "temperature": 2}}
    config = tiny(settings | {"train.batch_size": 2, "train.steps": 6})
    data = {"problem": "text_file", "data": corpus, "mesh": "data=1"}
    moe.train(config, tmp_path / "whole", **data)
    moe.train(config, tmp_path / "cut", steps=2, **data)
    shutil.move(newest, teacher / "checkpoints/60")
    moe.train(config, tmp_path / "cut", steps=4, mesh="data=1")
    shutil.rmtree(teacher)
    moe.fork(tmp_path / "cut", tmp_path / "fork")
    shutil.rmtree(tmp_path / "cut")
    moe.train(config, tmp_path / "fork", mesh="data=1")
    fork, whole = ([r["train/distill_kl"] for r in curve(tmp_path / n)] for n in ("fork", "whole"))
    assert fork == whole


class Killed(BaseException):
    pass


@pytest.mark.parametrize("place", [(run_setup, "_started"), (loop._Loop, "advance")])
def test_a_fine_tune_that_is_killed_early_resumes_as_what_was_asked(
    imported, corpus, tmp_path, monkeypatch, place
):
    folder = shutil.copytree(imported("llama"), tmp_path / "run")
    config = moe.load(folder).config.override(LORA | {"train": {"steps": 7, "seq_len": 16}})
    before = (folder / "config.json").read_bytes()
    (tmp_path / "empty.txt").touch()
    for mistake, data in (({"model.hidden_size": 32}, corpus), ({}, tmp_path / "empty.txt")):
        with pytest.raises(moe.UserError):
            moe.train(config.override(mistake), folder, problem="text_file", data=data)
        assert (folder / "config.json").read_bytes() == before

    def kill(*_):
        raise Killed

    monkeypatch.setattr(*place, kill)
    with pytest.raises(Killed):
        moe.train(config, folder, problem="text_file", data=corpus, mesh="data=1")
    record = read_record(folder)
    assert (record.problem, record.data) == ("text_file", str(corpus))
    assert moe.Experiment(record.config) == config and saved_steps(folder) == [0]
    assert record.history[-1]["changed"]["lora.rank"] == [0, 2] and len(record.history) == 2


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, corpus):
    """A run with an EMA and a router's bias, and its fork after some steps of LoRA."""
    folder = tmp_path_factory.mktemp("tuned")
    settings = {"moe.router": "sigmoid", "sigmoid.bias_rate": 0.1, "train.ema_decay": 0.9}
    config = tiny(settings | {"train.steps": 5, "train.batch_size": 2})
    moe.train(config, folder / "base", problem="text_file", data=corpus, mesh="data=1")
    moe.fork(folder / "base", folder / "lora", settings=LORA | {"train.steps": 12})
    start = logits(folder / "lora")
    moe.train(moe.load(folder / "lora").config, folder / "lora", mesh="data=1")
    return folder / "base", folder / "lora", start


def logits(folder, **options):
    return stored.logits(moe.load(folder, mesh="data=1", **options), np.arange(3, 12))


def test_lora_leaves_the_base_model_as_it_was_evaluated(tuned):
    base, lora, start = tuned
    np.testing.assert_allclose(start, logits(base), atol=1e-5)
    np.testing.assert_allclose(logits(lora, settings={"lora.rank": 0}), start, atol=1e-5)
    assert np.abs(logits(lora) - start).max() > 0.01
    before, after = (arrays(moe.load(folder).model) for folder in (base, lora))
    assert before["decoder/moe_0/router/bias"].any()
    assert all((after[path] == array).all() for path, array in before.items())


@pytest.mark.parametrize("change", [{"lora.targets": "w_q"}, {"lora.rank": 0}, {"lora.rank": 3}])
def test_adapters_that_lose_their_place_are_merged(tuned, tmp_path, change):
    _, lora, _ = tuned
    moe.fork(lora, fork := tmp_path / "fork", settings=change)
    np.testing.assert_allclose(logits(fork), logits(lora), atol=1e-4)
    if change != {"lora.rank": 0}:
        np.testing.assert_allclose(logits(lora, settings=change), logits(lora), atol=1e-4)
    config = moe.load(fork).config.override({"train.steps": 13, "train.learning_rate": 0})
    moe.train(config, fork, mesh="data=1")
    raw = arrays(moe.load(fork, step=12, settings={"train.ema_decay": 0}).model, nnx.Param)
    after = arrays(moe.load(fork, settings={"train.ema_decay": 0}).model, nnx.Param)
    assert all((after[path] == raw[path]).all() for path in raw if not path.endswith("lora_a"))


def test_keeping_many_lora_checkpoints_looks_at_each_once(tmp_path, monkeypatch):
    looks = []
    monkeypatch.setattr(
        checkpoint_writer, "has_item", lambda _, s, item: looks.append(s) or s % 50 > 0
    )
    policy = checkpoint_writer._Kept(tmp_path, newest=30)
    for count in range(1, 121):
        saved = [types.SimpleNamespace(step=step) for step in range(count)]
        keeps = policy.should_preserve(saved, context=None)
    assert list(np.flatnonzero(keeps)) == [50, *range(90, 120)] and len(looks) == 120
