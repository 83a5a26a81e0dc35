import json
import pickle
import shutil
from pathlib import Path

import pytest

import moe_transformer as moe
from tests.released.surface import PINNED, surface

FOLDERS = sorted(Path(__file__).parent.glob("format_*"))


def test_the_public_names_are_the_pinned_ones():
    pinned, now = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - now, "a program that uses these would break"
    assert not now - pinned, "if these are meant to be public: python -m tests.released.surface"


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_stored_run_evaluates_decodes_and_resumes(folder, tmp_path, monkeypatch):
    for name in ("load", "loads", "Unpickler"):  # It holds no code, so nothing may be unpickled.
        monkeypatch.setattr(pickle, name, None)
    recorded, data = json.loads((folder / "values.json").read_text()), folder / "data.txt"
    run = moe.load(shutil.copytree(folder / "run", tmp_path / "run"), mesh="data=1")
    assert moe.evaluate(run, data=data) == pytest.approx(recorded["scores"], rel=1e-4)
    assert moe.generate(run, ["the cat"], temperature=0, max_new_tokens=12) == recorded["greedy"]
    moe.train(run.config, run.directory, data=data, mesh="data=1")
    losses = [row["train/loss"] for row in moe.runs.read_metrics(run.directory)]
    assert losses == pytest.approx(recorded["losses"], rel=1e-3)
