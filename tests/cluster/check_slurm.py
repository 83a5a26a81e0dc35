"""scripts/launch_slurm under a real Slurm, in a namespace that has only loopback."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from moe_transformer.runs import read_metrics
from moe_transformer.runs.checkpoints import saved_steps
from tests.cluster.namespaces import environment, ip, namespace, require, train_flags, wait_until

LAUNCHER = Path(__file__).parents[2] / "scripts/launch_slurm"
CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=localhost CPUs=2
PartitionName=all Nodes=localhost Default=YES
"""


@pytest.fixture
def slurm(tmp_path):
    """Returns a function that runs one of Slurm's commands."""
    require("ip", "unshare", "munged", "slurmctld", "slurmd", "sbatch")
    (tmp_path / "slurm.conf").write_text(CONFIG.format(folder=tmp_path))
    # Unlike that of v2, this plug-in does nothing until it is used, and here it never is.
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (tmp_path / "spool").mkdir()
    (tmp_path / "munge.key").write_bytes(os.urandom(128))
    (tmp_path / "munge.key").chmod(0o600)
    variables = environment(tmp_path / "cache") | {"SLURM_CONF": str(tmp_path / "slurm.conf")}
    variables |= {"MOE": str(Path(sys.executable).with_name("moe")), "MOE_REQUEUE": "1"}
    with contextlib.ExitStack() as stack:
        name = stack.enter_context(namespace("slurm"))
        # glibc resolves no name for Slurm on a host whose only address is 127.0.0.1.
        ip("-n", name, "address", "add", "127.0.0.2/8", "dev", "lo")
        inside = ["ip", "netns", "exec", name, "unshare", "--uts"]
        inside += ["sh", "-c", 'hostname localhost && exec "$@"', "sh"]

        def command(*arguments):
            options = {"env": variables, "cwd": tmp_path, "text": True}
            return subprocess.check_output([*inside, *map(str, arguments)], **options)

        munge = [f"--{kind}-file={tmp_path}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munge += [f"--socket={tmp_path}/munge.socket", "--foreground", "--force"]
        for daemon in (["munged", *munge], ["slurmctld", "-D"], ["slurmd", "-D"]):
            log = stack.enter_context((tmp_path / f"{daemon[0]}.log").open("w"))
            process = subprocess.Popen([*inside, *daemon], env=variables, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.terminate)
            wait_until((tmp_path / "munge.socket").exists, 10, "munged")
        wait_until(lambda: time.sleep(1) or "idle" in command("sinfo"), 30, "the node")
        yield command
        command("scancel", "--partition=all")
        wait_until(lambda: time.sleep(1) or not command("squeue", "-h"), 60, "the job to end")


def test_a_job_saves_at_its_time_limit_and_when_it_is_requeued(slurm, tmp_path, corpus):
    run, log = tmp_path / "run", tmp_path / "job.log"
    flags = train_flags(run, corpus, {"train.steps": 10**6, "train.checkpoint_every": 10**6})
    options = ["--ntasks=2", "--cpus-per-task=1", "--time=3", "--signal=TERM@90", f"--output={log}"]
    job = slurm("sbatch", "--parsable", *options, LAUNCHER, *flags, "--set=train.log_every=50")

    def found(pattern):
        time.sleep(0.5)
        return [int(n) for n in re.findall(pattern, log.read_text())] if log.exists() else []

    def trains_after(resumes):
        steps = found(r"resuming \S+ from step (\d+)")
        return len(steps) == resumes and max(found(r"step (\d+)/")) > steps[-1]

    wait_until(lambda: trains_after(1), 400, "the time limit, and the launcher's requeue")
    slurm("scontrol", "requeue", job := job.strip())  # As a pre-emption does.
    wait_until(lambda: trains_after(2), 300, "the second requeue")
    slurm("scancel", job)
    wait_until(lambda: len(found(r"step (\d+) is saved")) == 3, 60, "the last save")

    saves = found(r"step (\d+) is saved")
    print(f"saved at {saves}")
    assert found(r"resuming \S+ from step (\d+)") == saves[:2] and saved_steps(run) == saves
    assert [row["step"] for row in read_metrics(run)] == [1, *range(50, saves[-1] + 1, 50)]
    wait_until(lambda: time.sleep(1) or not slurm("squeue", "-h"), 60, "a cancelled job to go")
