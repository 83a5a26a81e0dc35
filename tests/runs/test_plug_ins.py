"""A run knows the plug-ins that made it."""

import itertools
import shutil
import sys

import pytest

import moe_transformer as moe
from moe_transformer.cli import main
from moe_transformer.core.registry import Registry
from moe_transformer.runs import plug_ins
from moe_transformer.runs.record import read_record
from tests.tiny import TINY, curve, tiny

FILES = {
    "helper.py": "GAIN = 2.0\n",
    "parts.py": '''
import jax.numpy as jnp
import numpy as np
import optax

from moe_transformer import register
from moe_transformer.data import MaskedProblem
from moe_transformer.layers import Layer, Stats

from .helper import GAIN

@register.layer
class Bent(Layer):
    """Bends."""

    def __call__(self, x, context, state=None):
        bent = jnp.tanh(x)
        small = x * 0.25
        return GAIN * bent + small, state, Stats()

@register.layer
class Unused(Layer):
    def __call__(self, x, context, state=None):
        return 3 * x, state, Stats()

@register.optimizer
def heavy_ball(config):
    return optax.trace(0.5)

@register.problem
class Counting(MaskedProblem):
    def examples(self, split):
        return [(None, f"{n} {n + 1}") for n in range(40)]

    def tokenize(self, text, tokenizer):
        ids = np.array([tokenizer.end_id, *tokenizer.encode(text), tokenizer.end_id])
        return ids, np.arange(len(ids)) >= 1
''',
}
CONFIG = {"model.layers": "bent", "train.optimizer": "heavy_ball", "train.steps": 4}


def unload(before):
    for registry, entries in before.items():
        registry.plug_ins = dict(entries)


@pytest.fixture(scope="module")
def registries():
    list(moe.register.layer)
    kinds = [kind for kind in vars(moe.register).values() if isinstance(kind, Registry)]
    yield (before := {registry: dict(registry.plug_ins) for registry in kinds})
    unload(before)


@pytest.fixture(scope="module")
def load(registries, tmp_path_factory):
    """Loads the plug-ins after an edit, in place of any earlier ones, as a new process would."""

    def edited(old="", new=""):
        unload(registries)
        assert any(old in text for text in FILES.values())
        (folder := tmp_path_factory.mktemp("code") / "mine").mkdir()
        for name, text in FILES.items():
            (folder / name).write_text(text.replace(old, new) if old else text)
        moe.load_user_dir(folder)
        return folder

    return edited


@pytest.fixture(scope="module")
def original(load, tmp_path_factory):
    folder = load()
    (folder / "helper.py").write_text("GAIN = 9.0  # Not what is running.\n")
    run = tmp_path_factory.mktemp("plugged") / "run"
    moe.train(tiny(CONFIG), run, problem="counting", steps=2, mesh="data=1")
    return run


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def resume(run):
    moe.train(tiny(CONFIG), run, steps=3, mesh="data=1")
    return read_record(run).history


def test_the_copy_is_the_code_that_ran_and_is_only_imported_when_named(run, registries):
    copy = run / read_record(run).plug_ins.folder / "mine"
    assert {path.name: path.read_text() for path in copy.iterdir()} == FILES
    unload(registries)
    with pytest.raises(moe.UserError, match=r"needs .* of mine/parts\.py") as raised:
        moe.load(run)
    assert f"--user-dir {copy}" in str(raised.value)
    modules = list(sys.modules.values())
    assert not any(str(run) in str(vars(module).get("__file__")) for module in modules if module)
    moe.load_user_dir(copy)
    assert len({entry["plug_ins"] for entry in resume(run)}) == 1


@pytest.mark.parametrize(
    "edit",
    [
        ("GAIN * bent + small", "small + bent * GAIN"),
        ("Stats()", 'Stats(means={"size": jnp.abs(x).mean()})'),
        ("        bent = jnp.tanh(x)\n", "        bent, _ = jnp.tanh(x), jnp.exp(x)\n"),
        ("3 * x", "4 * x"),
    ],
)
def test_an_edit_that_changes_nothing_for_the_run_is_only_noted(run, load, edit):
    load(*edit)
    assert moe.load(run).step == 2
    first, second = resume(run)
    assert first["plug_ins"] != second["plug_ins"] and "accepted_in_place_of" not in second
    assert all((run / entry["plug_ins"] / "mine/parts.py").exists() for entry in (first, second))


@pytest.mark.parametrize(
    ("edit", "file", "what"),
    [
        (("2.0", "2.001"), "helper", "outputs"),
        (("trace(0.5)", "trace(0.6)"), "parts", "training step"),
        (("x * 0.25", "x * (0.5 if context.train else 0.25)"), "parts", "training step"),
        ((">= 1", ">= 2"), "parts", "training batches"),
    ],
)
def test_an_edit_that_changes_a_result_stops_until_it_is_accepted(run, load, edit, file, what):
    folder, before = load(*edit), (run / "config.json").read_bytes()
    with pytest.raises(moe.UserError, match=f"{folder}/{file}.py has changed .* run's {what}"):
        resume(run)
    assert (run / "config.json").read_bytes() == before and len(curve(run)) == 2
    if what == "outputs":
        for call in (moe.load, lambda run: moe.fork(run, run.parent / "fork")):
            with pytest.raises(moe.UserError, match="--accept-changed-code"):
                call(run)
        with pytest.raises(SystemExit, match="0"):
            main(["eval", f"--run-dir={run}", "--mesh=data=1", "--accept-changed-code"])
    else:
        assert moe.load(run).step == 2
        with moe.accept_changed_code():
            resume(run)
    first, accepted, *_ = resume(run)
    assert (accepted["step"], accepted["accepted_in_place_of"]) == (2, first["plug_ins"])


def test_after_an_upgrade_the_source_that_the_run_reaches_decides(run, load, monkeypatch):
    counter = itertools.count()
    monkeypatch.setattr(plug_ins, "_environment", lambda: "other libraries")
    monkeypatch.setattr(plug_ins, "program_digest", lambda *_: str(next(counter)))
    for edit in [('"""Bends."""', '"""Curves."""  # Or so.'), ("3 * x", "4 * x"), ("0.5", "0.6")]:
        load(*edit)
        assert moe.load(run).step == 2
    load("2.0", "2.001")
    with pytest.raises(moe.UserError, match="may alter the run's outputs"):
        moe.load(run)


def test_a_run_that_names_no_plug_in_needs_none(load, corpus, tmp_path):
    load()
    moe.train(tiny(), tmp_path, problem="text_file", data=corpus, steps=1, mesh="data=1")
    assert read_record(tmp_path).plug_ins is None and not (tmp_path / "plug_ins").exists()


@pytest.mark.slow
def test_trials_of_other_code_are_not_taken_for_seeds_of_one_another(load, tmp_path):
    definition = {"method": "grid", "parameters": {"train.seed": {"values": [1, 2, 3]}}}
    options = {"hparams": "attention_lm_moe_debug", "problem": "counting", "mesh": "data=1"}

    def sweep(trials):
        moe.sweep(definition, tmp_path / "out", settings=TINY | CONFIG, trials=trials, **options)
        return [len(group.runs) for group in moe.compare([tmp_path / "out"]).groups]

    load()
    sweep(1)
    load("GAIN * bent", "bent * GAIN")
    assert sweep(2) == [2]
    load("2.0", "3.0")
    with pytest.raises(moe.UserError, match=r"helper\.py has changed"):
        sweep(3)
    with moe.accept_changed_code():
        assert sorted(sweep(3)) == [1, 2]
