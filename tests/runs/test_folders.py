"""A folder that is being made is whole or absent, however the attempt ends."""

import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.runs.creation import write_checkpoint
from moe_transformer.runs.deferred import Deferred
from moe_transformer.runs.folders import new_folder


def fill(folder, text="new"):
    with new_folder(folder) as place:
        (place / "weights").mkdir()
        for name in ("weights/a", "config.json", "z"):
            (place / name).write_text(text)


def contents(folder):
    return {str(p.relative_to(folder)): p.is_dir() or p.read_text() for p in folder.rglob("*")}


WHOLE = {"out": True, "out/weights": True} | {
    f"out/{name}": "new" for name in ("weights/a", "config.json", "z")
}


@pytest.mark.parametrize("exists", [False, True])
def test_a_kill_before_any_rename_blocks_no_retry_and_leaves_nothing(tmp_path, monkeypatch, exists):
    (home := tmp_path / "home").mkdir()
    if exists:
        (home / "out").mkdir()
    left, rename = [], Path.rename

    def snapshot_first(path, target):
        left.append(shutil.copytree(home, tmp_path / str(len(left))))
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", snapshot_first)
        fill(home / "out", "old")
    assert len(left) == (3 if exists else 1)
    for folder in left:
        fill(folder / "out")
        assert contents(folder) == WHOLE
    (left[0] / "out/.new.partial").mkdir()  # Killed after the last rename.
    with pytest.raises(moe.UserError, match=r"it has config\.json"):
        fill(left[0] / "out", "other")
    assert contents(left[0]) == WHOLE


def test_what_the_user_has_put_beside_a_stopped_attempt_stays(tmp_path):
    (tmp_path / ".new.partial").mkdir()
    (tmp_path / ".new.partial/claims.json").write_text('["z", "../notes"]')
    for name in ("z", "notes"):
        (tmp_path / name).write_text("text")
    with pytest.raises(moe.UserError, match="it has notes"):
        fill(tmp_path)
    assert contents(tmp_path) == {"notes": "text"}


def test_an_attempt_that_is_going_on_is_not_disturbed(tmp_path):
    with new_folder(tmp_path / "out") as place:
        (place / "a").write_text("first")
        with pytest.raises(moe.UserError, match="another process is writing"):
            fill(tmp_path / "out")
    assert contents(tmp_path) == {"out": True, "out/a": "first"}


def test_sigterm_stops_the_writing_and_leaves_nothing(tmp_path):
    reads = []

    def read():
        reads.append(os.kill(os.getpid(), signal.SIGTERM) if len(reads) == 1 else None)
        time.sleep(0.1)
        return np.ones(2, np.float32)

    weights = {str(i): Deferred((2,), np.dtype("f4"), read) for i in range(200)}
    with pytest.raises(SystemExit, match="143"), new_folder(tmp_path / "out") as place:
        write_checkpoint(place, 0, {"weights": weights})
    assert len(reads) < 200 and contents(tmp_path) == {}
