"""Two real processes of two devices each, over gloo on 127.0.0.1."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import psutil
import pytest

import moe_transformer as moe
from moe_transformer.core import native_build as build
from moe_transformer.distributed import cluster
from moe_transformer.runs.checkpoints import saved_steps
from tests.runs.test_faults import flip_a_bit
from tests.tiny import TINY, curve, tiny

SETTINGS = {
    "model.layers": "moe",  # Every process compiles every program.
    "train.steps": 20,
    "train.accumulate": 2,
    "train.log_every": 2,
    "train.eval_every": 8,
    "train.checkpoint_every": 4,
    "data.tokenizer": "sentencepiece",
    "data.vocab_size": 280,
}
GRPO = {
    "model.layers": "moe",
    "train.objective": "grpo",
    "train.eval_batches": 1,
    "arithmetic.digits": 1,
}
GRPO |= {"grpo.reward": "pattern", "grpo.pattern": "[a-z]", "grpo.group_size": 4}
GRPO |= {"grpo.max_new_tokens": 4, "grpo.updates": 2, "grpo.kl_weight": 0.1}
PROMPTS = ["the cat", "a dog ran", "née"]
EXIT_SECONDS = 60  # What docs/hosts.md promises.


def run_pair(folder, commands, number, at_step, after):
    """Process 1 gets the signal as it loads step `at_step`. `commands` maps an id to its list."""
    folder.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    hosts = []
    with contextlib.ExitStack() as stack:
        for i in range(2):
            first, *rest = commands(i)
            first = [
                *first,
                f"--coordinator=127.0.0.1:{port}",
                "--processes=2",
                f"--process-id={i}",
            ]
            arguments = [folder / f"rows{i}", int(number), 8 * at_step - 1 if i else -1, after]
            environment = {k: v for k, v in os.environ.items() if "_proxy" not in k.lower()} | {
                "JAX_PLATFORMS": "cpu",
                "JAX_NUM_CPU_DEVICES": "2",
                "TPU_SKIP_MDS_QUERY": "1",
                "MOE_CACHE_DIR": str(folder / f"cache{i}"),
            }
            (folder / f"cache{i}").mkdir()  # Each tokenises for itself, but need not compile C++.
            (folder / f"cache{i}/native").symlink_to(build.library().parent)
            script = Path(__file__).with_name("host.py")
            process = subprocess.Popen(
                [sys.executable, script, *map(str, arguments), json.dumps([first, *rest])],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context((folder / f"out{i}").open("w")),
                stderr=stack.enter_context((folder / f"err{i}").open("w")),
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            hosts.append(SimpleNamespace(process=process, listening=set(), ended=None))
        deadline = time.monotonic() + 300
        while not all(host.ended for host in hosts) and time.monotonic() < deadline:
            time.sleep(0.2)
            for host in (host for host in hosts if not host.ended):
                with contextlib.suppress(psutil.Error):
                    sockets = psutil.Process(host.process.pid).net_connections()
                    host.listening |= {s.laddr.ip for s in sockets if s.status == "LISTEN"}
                if host.process.poll() is not None:
                    host.ended = time.monotonic()
    for i, host in enumerate(hosts):
        host.code, host.cache = host.process.returncode, folder / f"cache{i}"
        host.out, host.err = ((folder / f"{name}{i}").read_text() for name in ("out", "err"))
        print(f"process {i} exited {host.code}:\n{host.err}")
        host.rows = [int(row) for row in (folder / f"rows{i}").read_text().split()]
    return hosts


def assert_same_curve(rows, expected):
    assert [sorted(row) for row in rows] == [sorted(row) for row in expected]
    for row, twin in zip(rows, expected, strict=True):
        for key in row.keys() & {"step", "train/loss", "train/grad_norm", "eval/loss"}:
            assert row[key] == pytest.approx(twin[key], rel=1e-3), (row["step"], key)


@pytest.mark.slow
def test_two_processes_train_die_resume_stop_and_hand_over_to_one(tmp_path, corpus):
    """One test, so that parallel workers do not each pay for the two starts."""
    run, prompts = tmp_path / "run", tmp_path / "prompts.txt"
    prompts.write_text("\n".join(PROMPTS), "utf-8")
    train = ["train", f"--run-dir={run}", "--mesh=data=2,expert=2"]
    start = [*train, "--hparams=attention_lm_moe_debug", "--problem=text_file", f"--data={corpus}"]
    start += [f"--set={k}={v}" for k, v in (TINY | SETTINGS).items()]

    leader, follower = run_pair(
        tmp_path / "first", lambda i: [start], signal.SIGKILL, 7, run / "checkpoints/4"
    )
    assert follower.code == -signal.SIGKILL
    assert leader.code != 0 and leader.ended - follower.ended < EXIT_SECONDS
    print(f"the survivor exited after {leader.ended - follower.ended:.1f} s")
    assert saved_steps(run) == [4]
    # Each loads row 0 once to check the data, and then its half of each micro-batch of 4.
    for half, host in enumerate((leader, follower)):
        loaded = list(dict.fromkeys(host.rows[1:]))  # A save tries the last batch again.
        assert loaded[:24] == [row for row in range(48) if row % 4 // 2 == half]
    assert list(leader.cache.rglob("tokenizer-*")) and not list(follower.cache.rglob("tokenizer-*"))
    assert "step 1/20" in leader.err and "step" not in follower.err
    for host in (leader, follower):
        assert {ip.removeprefix("::ffff:") for ip in host.listening} == {"127.0.0.1"}

    def second(i):
        reading = [f"--run-dir={run}", "--mesh=fsdp=2,tensor=2", "--json"]
        return [
            [*train, f"--set=train.learning_rate={0.01 + i}"],
            [*train, "--seed=5"],
            ["eval", *reading],
            [
                "decode",
                *reading,
                "--max-new-tokens=6",
                f"--from-file={prompts if i == 0 else 'no'}",
            ],
            warm,
            [*rollouts, "--steps=1"],
            [*rollouts, "--steps=3"],
            train,
        ]

    warm = [*start, f"--run-dir={tmp_path / 'warm'}", f"--set=rules.warm_start..={run}"]
    warm += ["--steps=2", "--profile", "--set=train.keep_best=true"]
    rollouts = [*train, "--hparams=attention_lm_moe_debug", "--problem=arithmetic"]
    rollouts += [f"--run-dir={tmp_path / 'grpo'}"]
    rollouts += [f"--set={k}={v}" for k, v in (TINY | GRPO).items()]
    early = shutil.copytree(run, tmp_path / "early")
    shutil.copytree(run / "checkpoints/4", run / "checkpoints/6")
    flip_a_bit(run / "checkpoints/6/weights")  # Both must agree to go back to step 4.
    leader, follower = run_pair(tmp_path / "second", second, signal.SIGTERM, 11, run)
    for host in (leader, follower):
        assert "train.learning_rate is 0.01 on process 0, and 1.01 on process 1" in host.err
        assert "train.seed: stored 0, given 5" in host.err
        assert host.code == 128 + signal.SIGTERM
    assert saved_steps(run) == [4, 8, 12]  # The first step after the signal that logs.
    assert follower.out == ""
    assert curve(tmp_path / "warm")[0]["train/loss"] < curve(run)[0]["train/loss"] - 0.1
    assert len(list((tmp_path / "warm/profile").rglob("*.trace.json.gz"))) == 2
    scores, *decoded = map(json.loads, leader.out.splitlines())
    alone = moe.load(early, mesh="data=1")
    assert scores == pytest.approx({"step": 4, **moe.evaluate(alone)}, rel=1e-4)
    assert [row["text"] for row in decoded] == moe.generate(alone, PROMPTS, max_new_tokens=6)

    for folder in (run, tmp_path / "whole"):
        moe.train(tiny(SETTINGS), folder, problem="text_file", data=corpus, mesh="data=1")
    assert_same_curve(curve(run), curve(tmp_path / "whole"))
    for steps in (1, 3):
        moe.train(tiny(GRPO), tmp_path / "alone", problem="arithmetic", steps=steps, mesh="data=1")
    for row, twin in zip(curve(tmp_path / "grpo"), curve(tmp_path / "alone"), strict=True):
        for key in ("tokens", "train/reward", "train/grad_norm"):
            assert row[key] == pytest.approx(twin[key], rel=1e-3)


@pytest.fixture
def initialize(monkeypatch):
    """Stands in for JAX's, whose detectors would ask a metadata server. It finds no cluster."""
    calls = []

    def fake(**options):
        calls.append(options)
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", fake)
    return calls


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((None, 2, 0), "go with --coordinator HOST:PORT"),
        (("auto", None, 0), "go with --coordinator HOST:PORT"),
        (("127.0.0.1", 2, 0), "use HOST:PORT"),
        (("127.0.0.1:70000", 2, 0), "use HOST:PORT"),
        (("127.0.0.1:1234", 2, None), "needs both"),
        (("127.0.0.1:1234", 2, 2), "ids count from 0"),
    ],
)
def test_incomplete_flags_are_refused_before_any_connection(initialize, flags, message):
    with pytest.raises(moe.UserError, match=message):
        cluster.join(*flags)
    assert not initialize


def test_only_auto_runs_the_detectors(initialize):
    cluster.join(None)
    for flags in (("auto",), ("localhost:1234", 2, 0)):
        with pytest.raises(moe.UserError, match="found no cluster"):
            cluster.join(*flags)
    assert [call.get("cluster_detection_method") for call in initialize] == [None, "deactivate"]


@pytest.mark.slow
def test_stages_on_two_processes_save_their_own_layers(tmp_path, corpus):
    settings = {"model.layers": "moe*4", "train.accumulate": 2, "train.steps": 4}
    train = ["train", f"--run-dir={tmp_path / 'run'}", "--mesh=stage=2,expert=2"]
    train += ["--hparams=attention_lm_moe_debug", "--problem=text_file", f"--data={corpus}"]
    train += [f"--set={k}={v}" for k, v in (TINY | settings).items()]
    commands = [[*train, "--steps=2"], [*train, "--steps=3"]]
    hosts = run_pair(tmp_path / "hosts", lambda i: commands, 0, 0, tmp_path)
    assert [host.code for host in hosts] == [0, 0]
    options = {"problem": "text_file", "data": corpus, "mesh": "data=1"}
    moe.train(tiny(settings), tmp_path / "run", **options)
    for steps in (2, 3, 4):
        moe.train(tiny(settings), tmp_path / "alone", steps=steps, **options)
    assert_same_curve(curve(tmp_path / "run"), curve(tmp_path / "alone"))
