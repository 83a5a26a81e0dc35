"""Three hosts, each with its own address and cache. `scripts/test --cluster` collects this."""

import contextlib
import subprocess
import sys
import time

import pytest

import moe_transformer as moe
from moe_transformer.runs import read_metrics
from moe_transformer.runs.checkpoints import saved_steps
from tests.cluster.namespaces import (
    SETTINGS,
    environment,
    ip,
    namespace,
    require,
    train_flags,
    wait_until,
)
from tests.tiny import curve, tiny
from tests.training.test_hosts import EXIT_SECONDS, assert_same_curve

RUN = {"train.steps": 100, "train.checkpoint_every": 20, "train.learning_rate": 0.002}
RUN |= {"moe.num_experts": 6, "moe.router": "hash", "train.batch_ramp.30": 24}


@pytest.fixture
def network():
    """Returns the switch's namespace, and those of the hosts."""
    require("ip")
    with contextlib.ExitStack() as stack:
        switch, *hosts = (stack.enter_context(namespace(role)) for role in ("switch", 0, 1, 2))
        ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for i, host in enumerate(hosts):
            ip(
                "-n",
                switch,
                "link",
                "add",
                f"port{i}",
                "type",
                "veth",
                "peer",
                "eth0",
                "netns",
                host,
            )
            ip("-n", switch, "link", "set", f"port{i}", "master", "bridge0", "up")
            ip("-n", host, "address", "add", f"10.77.0.{i + 1}/24", "dev", "eth0")
            ip("-n", host, "link", "set", "eth0", "up")
        yield switch, hosts


@contextlib.contextmanager
def started(hosts, folder, corpus):
    processes = []
    with contextlib.ExitStack() as stack:
        for i, host in enumerate(hosts):
            command = [
                "ip",
                "netns",
                "exec",
                host,
                sys.executable,
                "-m",
                "moe_transformer",
                "train",
            ]
            command += [*train_flags(folder / "run", corpus, RUN), f"--mesh=expert={len(hosts)}"]
            command += ["--coordinator=10.77.0.1:7700", f"--processes={len(hosts)}"]
            log = stack.enter_context((folder / f"log{i}").open("a"))
            process = subprocess.Popen(
                [*command, f"--process-id={i}"],
                env=environment(folder / f"cache{i}"),
                stdout=log,
                stderr=log,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def test_nothing_is_lost_and_nothing_hangs(network, tmp_path, corpus):
    (switch, hosts), run = network, tmp_path / "run"

    def has_logged(step):
        return run.exists() and any(row["step"] >= step for row in read_metrics(run))

    def is_saving():
        return any(run.glob("checkpoints/40.*tmp*/*/*"))

    def cut(processes):
        # On the switch, so that the host only meets silence.
        ip("-n", switch, "link", "set", "port2", "nomaster")

    for event, is_time, fault, kept in (
        ("a cut in a step", lambda: has_logged(25) and saved_steps(run), cut, [20]),
        ("a cut in a save", is_saving, cut, [20]),
        (
            "the leader's death",
            lambda: has_logged(45) and 40 in saved_steps(run),
            lambda p: p[0].kill(),
            [20, 40],
        ),
    ):
        ip("-n", switch, "link", "set", "port2", "master", "bridge0")
        with started(hosts, tmp_path, corpus) as processes:
            wait_until(is_time, 300, event)
            fault(processes)
            start = time.monotonic()
            codes = [p.wait(start + EXIT_SECONDS - time.monotonic()) for p in processes]
        print(f"after {event}, all had exited in {time.monotonic() - start:.0f} s, with {codes}")
        assert all(codes) and saved_steps(run) == kept

    with started(hosts[:2], tmp_path, corpus) as processes:
        assert [process.wait(300) for process in processes] == [0, 0]
    options = {"problem": "text_file", "data": corpus, "mesh": "data=1"}
    moe.train(tiny(SETTINGS | RUN), tmp_path / "whole", **options)
    assert_same_curve(curve(run), curve(tmp_path / "whole"))
    assert not any(run.glob("checkpoints/*tmp*"))
