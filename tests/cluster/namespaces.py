"""Network namespaces, which reach each other and nothing else."""

import contextlib
import os
import shutil
import subprocess
import time

import pytest

from tests.tiny import TINY

SETTINGS = {"model.layers": "moe", "train.batch_size": 12}


def require(*programs):
    if os.geteuid() or not all(map(shutil.which, programs)):
        pytest.fail(f"this needs root, and {', '.join(programs)}. See docs/hosts.md.")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def namespace(role):
    ip("netns", "add", name := f"moe-{os.getpid()}-{role}")
    try:
        ip("-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        ip("netns", "delete", name)


def environment(cache):
    own = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    return own | {"JAX_NUM_CPU_DEVICES": "1", "MOE_CACHE_DIR": str(cache), "MOE_NATIVE": "0"}


def train_flags(run, corpus, settings):
    flags = ["--hparams=attention_lm_moe_debug", "--problem=text_file", f"--data={corpus}"]
    sets = (f"--set={key}={value}" for key, value in (TINY | SETTINGS | settings).items())
    return [*flags, f"--run-dir={run}", *sets]


def wait_until(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.005)
