import json
import pickle
import pickletools
import shutil
from pathlib import Path

import pytest

import moe_transformer as moe
from tests.released.surface import PINNED, surface

HERE = Path(__file__).parent
FOLDERS = sorted(HERE.glob("format_*"))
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


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_stored_run_evaluates_decodes_and_resumes(folder, tmp_path, monkeypatch):
    # It holds no code, so nothing may be unpickled. Modules that are imported meanwhile may
    # subclass Unpickler, so that stays as it is, and the files are looked at instead.
    for name in ("load", "loads"):
        monkeypatch.setattr(pickle, name, None)
    assert not any(is_pickle(path.read_bytes()) for path in folder.rglob("*") if path.is_file())
    recorded, data = json.loads((folder / "values.json").read_text()), folder / "data.txt"
    run = moe.load(shutil.copytree(folder / "run", tmp_path / "run"), mesh="data=1")
    assert moe.evaluate(run, data=data) == pytest.approx(recorded["scores"], rel=1e-4)
    assert moe.generate(run, ["the cat"], temperature=0, max_new_tokens=12) == recorded["greedy"]
    moe.train(run.config, run.directory, data=data, mesh="data=1")
    losses = [row["train/loss"] for row in moe.runs.read_metrics(run.directory)]
    assert losses == pytest.approx(recorded["losses"], rel=1e-3)


@pytest.mark.parametrize("name", ["scanned", "mixture", "upcycled", "plugged"])
def test_a_run_of_release_1_evaluates_decodes_and_resumes(name, tmp_path):
    moe.load_user_dir(RELEASE_1 / "plug_ins")
    recorded = json.loads((RELEASE_1 / name / "values.json").read_text())
    run = moe.load(shutil.copytree(RELEASE_1 / name / "run", tmp_path / "run"), mesh="data=1")
    assert moe.evaluate(run, data=DATA, beam=1) == pytest.approx(recorded["scores"], rel=1e-4)
    greedy = moe.generate(run, **recorded["decode"], temperature=0, max_new_tokens=8)
    assert greedy == recorded["greedy"]
    moe.train(run.config, run.directory, data=DATA, mesh="data=1")
    rows = list(moe.runs.read_metrics(run.directory))
    assert [row["train/loss"] for row in rows] == pytest.approx(recorded["losses"], rel=1e-4)
    assert rows[-1]["eval/loss"] == pytest.approx(recorded["final_loss"], rel=1e-4)


def test_a_sweep_of_release_1_goes_on_and_compares(tmp_path):
    moe.load_user_dir(RELEASE_1 / "plug_ins")
    recorded = json.loads((RELEASE_1 / "sweep" / "values.json").read_text())
    folder = shutil.copytree(RELEASE_1 / "sweep" / "folder", tmp_path / "sweep")
    for path in [folder / "sweep.json", *folder.glob("*/config.json")]:  # Its data has moved.
        path.write_text(path.read_text().replace('"/data/data.txt"', json.dumps(str(DATA))))
    trials = moe.sweep("old_sweep", folder, data=DATA, mesh="data=1", **recorded["arguments"])
    assert [trial.result for trial in trials] == pytest.approx(recorded["results"], rel=1e-4)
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
    run = moe.load(release_2 / name / "run", mesh="data=1")
    assert moe.evaluate(run, beam=1) == pytest.approx(recorded["scores"], rel=1e-4)
    assert moe.generate(run, ["the cat"], temperature=0, max_new_tokens=8) == recorded["greedy"]
    moe.train(run.config, run.directory, mesh="data=1")
    rows = list(moe.runs.read_metrics(run.directory))
    assert [row["train/loss"] for row in rows] == pytest.approx(recorded["losses"], rel=1e-4)
    assert rows[-1]["eval/loss"] == pytest.approx(recorded["final_loss"], rel=1e-4)


@pytest.mark.slow
def test_a_tuned_sweep_of_release_2_goes_on_to_the_same_rates(release_2):
    recorded = json.loads((release_2 / "sweep" / "values.json").read_text())
    folder, arguments = release_2 / "sweep" / "folder", recorded["arguments"]
    data = release_2 / "data.txt"
    trials = moe.sweep(recorded["definition"], folder, data=data, mesh="data=1", **arguments)
    assert [trial.found["train.learning_rate"] for trial in trials] == recorded["rates"]
    assert [trial.result for trial in trials] == pytest.approx(recorded["results"], rel=1e-3)
    assert len(moe.compare([folder]).groups) == 2
