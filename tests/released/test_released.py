import json
import pickle
import pickletools
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.core.sharding import Device
from moe_transformer.models.by_layer import by_keys
from moe_transformer.runs.checkpoints import Stored
from moe_transformer.runs.record import read_record
from moe_transformer.training.stored_state import starting_state
from moe_transformer.training.trainer import Trainer
from tests.released.surface import PINNED, surface
from tests.tiny import by_layer

HERE = Path(__file__).parent
RELEASE_1, DATA = HERE / "release_1", HERE / "format_1" / "data.txt"


def is_pickle(data):
    try:
        return bool(list(pickletools.genops(data))[1:])
    except ValueError:
        return False


def test_the_public_names_are_the_pinned_ones():
    pinned, now = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - now, "a program that uses these would break"
    assert not now - pinned, "if these are meant to be public: python -m tests.released.surface"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def plug_ins(tmp_path_factory):
    """Those of release 1, after the changelog's upgrade steps."""
    text = (RELEASE_1 / "plug_ins" / "parts.py").read_text()
    text = text.replace("remember", "update_kv_cache").replace(".aimed(", ".add_task_embedding(")
    (folder := tmp_path_factory.mktemp("plug_ins")).joinpath("parts.py").write_text(text)
    moe.load_user_dir(folder)


def resumes_under_todays_reading(run, recorded, caplog):
    """With all of its optimizer's state, its metrics and its history."""
    before, stored = read_record(run.directory), Stored(run.directory, 20, "optimizer")
    trainer = Trainer(run.config, run.tokenizer.vocab_size, run.mesh, run.model.tasks)
    _, state = starting_state(trainer, run.directory)
    held = by_keys(by_layer(trainer, state).optimizer)
    frozen = by_layer(trainer, state).frozen  # Release 1 kept moments for these too.
    assert held.keys() == {keys for keys in stored.forms if keys[-1] not in frozen}
    np.testing.assert_equal(held, stored.restore(held))

    moe.train(run.config, run.directory, data=DATA, mesh="data=1")
    rows = [row for row in moe.runs.read_metrics(run.directory) if "train/loss" in row]
    losses, kept = [row["train/loss"] for row in rows], sum(row["step"] <= 20 for row in rows)
    assert losses[:kept] == pytest.approx(recorded["losses"][:kept], rel=1e-6)
    assert len(losses) == len(recorded["losses"]) and np.isfinite(losses).all()
    *history, last = read_record(run.directory).history
    assert history == before.history and last["step"] == 20
    assert "today's" in last["reads_anew"] and caplog.text.count(last["reads_anew"]) == 1
    assert json.loads((run.directory / "config.json").read_text())["format_version"] == 2
    assert not read_record(run.directory).reads_anew


def test_a_run_of_format_1_evaluates_decodes_and_resumes(tmp_path, monkeypatch, caplog):
    # It holds no code, so nothing may be unpickled. Modules that are imported meanwhile may
    # subclass Unpickler, so that stays as it is, and the files are looked at instead.
    for name in ("load", "loads"):
        monkeypatch.setattr(pickle, name, None)
    assert not any(map(is_pickle, contents(HERE / "format_1").values()))
    recorded = json.loads((HERE / "format_1" / "values.json").read_text())
    run = moe.load(shutil.copytree(HERE / "format_1" / "run", tmp_path / "run"), mesh="data=1")
    assert moe.evaluate(run, data=DATA) == pytest.approx(recorded["scores"], rel=1e-4)
    assert moe.generate(run, ["the cat"], temperature=0, max_new_tokens=12) == recorded["greedy"]
    resumes_under_todays_reading(run, recorded, caplog)


@pytest.mark.parametrize("name", ["scanned", "mixture", "upcycled", "plugged"])
def test_a_run_of_release_1_evaluates_decodes_and_resumes(name, tmp_path, plug_ins, caplog):
    recorded = json.loads((RELEASE_1 / name / "values.json").read_text())
    folder = shutil.copytree(RELEASE_1 / name / "run", tmp_path / "run")
    before, run = contents(folder), moe.load(folder, mesh="data=1")
    if name == "plugged":  # Its tokenizer turns é into one byte. Release 1 counted that, not two.
        recorded["scores"]["bits_per_byte"] *= 45 / 46
    assert moe.evaluate(run, data=DATA, beam=1) == pytest.approx(recorded["scores"], rel=1e-4)
    greedy = moe.generate(run, **recorded["decode"], temperature=0, max_new_tokens=8)
    assert greedy == recorded["greedy"]
    assert contents(folder) == before, "a read-only run would not open"
    resumes_under_todays_reading(run, recorded, caplog)


def test_a_sweep_of_release_1_goes_on_and_compares(tmp_path, plug_ins):
    recorded = json.loads((RELEASE_1 / "sweep" / "values.json").read_text())
    folder = shutil.copytree(RELEASE_1 / "sweep" / "folder", tmp_path / "sweep")
    for path in [folder / "sweep.json", *folder.glob("*/config.json")]:  # Its data has moved.
        path.write_text(path.read_text().replace('"/data/data.txt"', json.dumps(str(DATA))))
    trials = moe.sweep("old_sweep", folder, data=DATA, mesh="data=1", **recorded["arguments"])
    assert [trial.result for trial in trials[:2]] == pytest.approx(
        recorded["results"][:2], rel=1e-6
    )
    assert [trial.state for trial in trials] == ["finished"] * 3
    varied = [list(group.settings) for group in moe.compare([folder]).groups]
    assert varied == [["train.learning_rate"]] * 3


@pytest.fixture
def release_2(tmp_path, monkeypatch):
    """A copy, whose records name the data where it is now. The student's teacher is relative."""
    folder = shutil.copytree(HERE / "release_2", tmp_path / "release_2")
    shutil.copy(DATA, folder)
    for path in [*folder.rglob("config.json"), *folder.rglob("sweep.json")]:
        path.write_text(path.read_text().replace('"/data/', json.dumps(f"{folder}/")[:-1]))
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("name", ["lora_chat", "blend", "hybrid", "student"])
def test_a_run_of_release_2_evaluates_decodes_and_resumes(name, release_2):
    recorded = json.loads((release_2 / name / "values.json").read_text())
    before, run = contents(release_2), moe.load(release_2 / name / "run", mesh="data=1")
    assert moe.evaluate(run, beam=1) == pytest.approx(recorded["scores"], rel=1e-4)
    assert moe.generate(run, ["the cat"], temperature=0, max_new_tokens=8) == recorded["greedy"]
    assert contents(release_2) == before, "a read-only run would not open"
    moe.train(run.config, run.directory, mesh="data=1")
    rows = list(moe.runs.read_metrics(run.directory))
    assert [row["train/loss"] for row in rows] == pytest.approx(recorded["losses"], rel=1e-4)
    assert rows[-1]["eval/loss"] == pytest.approx(recorded["final_loss"], rel=1e-4)


@pytest.mark.slow
def test_a_run_that_is_killed_as_it_takes_the_new_format_still_resumes(release_2):
    kill = """if True:
        import os, pathlib, sys
        from moe_transformer.cli import main
        move = pathlib.Path.replace
        pathlib.Path.replace = lambda a, b: os._exit(9) if b.name == "config.json" else move(a, b)
        main(sys.argv[1:])
    """
    folder = release_2 / "hybrid" / "run"
    command = [sys.executable, "-c", kill, "train", f"--run-dir={folder}", "--mesh=data=1"]
    assert subprocess.run(command).returncode == 9 and list(folder.glob("config.json.*.partial"))
    moe.train(moe.load(folder, mesh="data=1").config, folder, mesh="data=1")
    recorded = json.loads((release_2 / "hybrid" / "values.json").read_text())
    losses = [row["train/loss"] for row in moe.runs.read_metrics(folder)]
    assert losses == pytest.approx(recorded["losses"], rel=1e-4)


def test_what_release_2_recorded_of_kernels_and_of_displaced_built_ins_is_kept(
    release_2, monkeypatch
):
    for registry in (moe.register.router, moe.register.section):
        list(registry)
        monkeypatch.setattr(registry, "built_ins", dict(registry.built_ins))
    path = release_2 / "hybrid" / "run" / "config.json"
    fields = json.loads(path.read_text())
    fault = f"fault of gpu on NVIDIA H100 PCIe under JAX {jax.__version__}"
    fields["kernels"] = {
        "experts: bfloat16 [8, 8], on NVIDIA H100 PCIe": "static",
        fault: "is wrong",
    }
    fields["config"]["moe"]["router"] = "builtin_relu"
    path.write_text(json.dumps(fields))
    record = read_record(path.parent)
    assert record.kernels.faulty(Device("gpu", "NVIDIA H100 PCIe")) == {"gpu"}
    assert list(record.history[-1]["kernels"].values()) == ["static"]
    assert moe.register.router[moe.Experiment(record.config).moe.router] is moe.routing.ReLU


@pytest.mark.slow
def test_a_tuned_sweep_of_release_2_goes_on_to_the_same_rates(release_2):
    recorded = json.loads((release_2 / "sweep" / "values.json").read_text())
    folder, arguments = release_2 / "sweep" / "folder", recorded["arguments"]
    data = release_2 / "data.txt"
    trials = moe.sweep(recorded["definition"], folder, data=data, mesh="data=1", **arguments)
    assert [trial.found["train.learning_rate"] for trial in trials] == recorded["rates"]
    assert [trial.result for trial in trials] == pytest.approx(recorded["results"], rel=1e-3)
    assert len(moe.compare([folder]).groups) == 2
