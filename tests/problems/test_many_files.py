"""Ten times the files take ten times the work, counted in calls and never in time."""

import os
import sys

import pytest

import moe_transformer as moe
from moe_transformer import Experiment, register
from tests.problems.files import write

ROW = '{"text": "a b", "source": "a", "target": "b"}\n'


def calls(work):
    """Counts the calls of Python and of C that this thread makes."""
    total = 0

    def count(frame, event, argument):
        nonlocal total
        total += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return total


@pytest.mark.parametrize("command", ["text_file", "parallel_text", "prepare"])
def test_the_work_for_a_file_does_not_grow_with_their_number(tmp_path, monkeypatch, command):
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def cost(files):
        folder = write(tmp_path / str(files), {f"{n}.jsonl": ROW * 2 for n in range(files)})
        if command == "prepare":
            return calls(lambda: moe.prepare(folder, tmp_path / f"out{files}", workers=1))
        return calls(
            lambda: register.problem[command](Experiment(), folder).prepare().fingerprint()
        )

    cost(2)  # It loads what is loaded once.
    few, some, many = cost(10), cost(20), cost(100)
    assert (many - some) / 80 < 1.05 * (some - few) / 10
