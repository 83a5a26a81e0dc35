"""The checks of `scripts/test --device` on the CPU, and what runs them."""

import subprocess
import sys
import time

import pytest

from moe_transformer import register
from moe_transformer.layers.attention.base import Attention
from tests.device.__main__ import ROOT, report, run
from tests.device.checks import ATTENTION, CHECKS


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_on_the_cpu(name, tmp_path, request):
    if "stages" in name:
        request.getfixturevalue("no_cached_programs")
    CHECKS[name](tmp_path)


def test_every_kind_of_attention_for_text_has_a_check():
    kinds = {name for name, kind in register.layer.built_ins.items() if issubclass(kind, Attention)}
    assert kinds - set(ATTENTION.split()) <= {"cross", "local_2d", "pseudolocal"}


def test_with_no_accelerator_it_says_so_and_fails(tmp_path):
    command = [ROOT / "scripts/test", "--device", "--report", tmp_path / "report"]
    environment = {"PATH": "/usr/bin:/bin", "JAX_PLATFORMS": "cpu", "PYTHON": sys.executable}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "JAX sees no accelerator" in result.stderr


def test_a_crash_and_a_hang_are_reported_with_the_rest():
    programs = {
        "crash": "import os, sys; print('a cause', file=sys.stderr); os.abort()",
        "hang": "import os, time; os.fork(); time.sleep(600)",
        "fine": "print('a figure')",
    }
    outcomes = [run(n, ["-c", code], time.monotonic() + 3) for n, code in programs.items()]
    text = report("1 x card", [*outcomes, run("late", ["-c", ""], 0)])
    assert all(part in text for part in ("a cause", "ran out of time", "a figure", "no time"))
    assert text.endswith("FAILED: crash, hang, late\n")
