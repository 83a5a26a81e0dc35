"""Times what a user waits for besides arithmetic: start-up, input, logging and checkpoints."""

import argparse
import collections
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

MOE = sys.executable, "-m", "moe_transformer"


def seconds_until(marker: str, *arguments: str, **environment: str) -> float:
    """From a command's start to the first line of its output that has `marker`."""
    start, found = time.perf_counter(), []
    options: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*MOE, *arguments], env=os.environ | environment, **options) as process:
        found = [time.perf_counter() - start for line in process.stdout or () if marker in line]
    if process.returncode or not found:
        sys.exit(f"error: moe {' '.join(arguments)} failed.")
    return found[0]


def report_starts(name: str, folder: str) -> None:
    helps = [seconds_until("Commands", "--help") for _ in range(5)]
    print(f"moe --help: {statistics.median(helps):.2f} s")
    for title, step, run in (
        ("no caches", 1, "a"),
        ("a second start", 1, "b"),
        ("resumed", 2, "b"),
    ):
        command = "train", f"--hparams={name}", f"--run-dir={folder}/{run}", f"--steps={step}"
        seconds = seconds_until(f"step {step}/", *command, MOE_CACHE_DIR=f"{folder}/cache")
        print(f"To the first step, {title}: {seconds:.1f} s", flush=True)


def report_shares(name: str, folder: str) -> None:
    """Each part's median time in a real run, times how often the set asks for it."""
    import moe_transformer as moe
    from moe_transformer.training.loop import _Loop

    times = collections.defaultdict(list)

    def timed(method: str) -> Callable[..., Any]:
        original = getattr(_Loop, method)

        def call(*arguments: Any, **options: Any) -> Any:
            start, result = time.perf_counter(), original(*arguments, **options)
            times[method].append(time.perf_counter() - start)
            return result

        return call

    train = (config := moe.hparams(name)).train
    every = {"batch": 1, "log": train.log_every, "save": train.checkpoint_every}
    config = config.override({"train": {"steps": 60, "log_every": 10, "checkpoint_every": 20}})
    timers: Any = {method: timed(method) for method in every}
    with mock.patch.multiple(_Loop, **timers):
        moe.train(config, f"{folder}/c")
    step = list(moe.runs.read_metrics(f"{folder}/c"))[-1]["seconds"] / 60
    shares = {method: statistics.median(times[method]) / n / step for method, n in every.items()}
    parts = ", ".join(f"{method} {share:.2%}" for method, share in shares.items())
    print(f"Of a step of {1e3 * step:.0f} ms: {parts}, in all {sum(shares.values()):.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hparams", default="attention_lm_moe_laptop")
    name = parser.parse_args().hparams
    with tempfile.TemporaryDirectory() as folder:
        report_starts(name, folder)
        report_shares(name, folder)


if __name__ == "__main__":
    main()
