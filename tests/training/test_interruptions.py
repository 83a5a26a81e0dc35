"""Real processes, stopped by real signals."""

import signal
import subprocess
import sys
import time

import pytest

import moe_transformer as moe
from moe_transformer.runs import read_metrics
from moe_transformer.runs.checkpoints import saved_steps
from tests.tiny import TINY, curve, tiny

SETTINGS = {"train.steps": 400, "train.checkpoint_every": 100}


def stop_when(command, condition, number):
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + 300
        while not condition() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)
        process.send_signal(number)
        return process.wait()


@pytest.mark.slow
def test_a_run_survives_ctrl_c_sigterm_and_a_kill_mid_save(tmp_path, corpus):
    run = tmp_path / "run"
    command = [sys.executable, "-m", "moe_transformer", "train", f"--run-dir={run}"]
    command += ["--hparams=attention_lm_moe_debug", "--problem=text_file", f"--data={corpus}"]
    command += ["--mesh=data=1", *(f"--set={k}={v}" for k, v in (TINY | SETTINGS).items())]

    def logged():
        return sum(1 for _ in read_metrics(run))

    for number in (signal.SIGINT, signal.SIGTERM):
        start = logged()
        assert stop_when(command, lambda s=start: logged() > s + 3, number) == 128 + number
        assert start < logged() == saved_steps(run)[-1] < 300

    def saving():
        return list(run.glob("checkpoints/*tmp*/*"))

    assert stop_when(command, saving, signal.SIGKILL) == -signal.SIGKILL
    assert saving()

    for folder in (run, tmp_path / "whole"):
        moe.train(tiny(SETTINGS), folder, problem="text_file", data=corpus, mesh="data=1")
    assert curve(run) == curve(tmp_path / "whole")
