"""Times what a user waits for besides arithmetic: start-up, input, logging and checkpoints.

With `--against`, another checkout takes turns with this one on the start-up figures.
"""

import argparse
import collections
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

MOE = sys.executable, "-m", "moe_transformer"
LITTLE_DATA = (
    *("--problem=text_file", f"--data={Path(__file__).resolve().parents[1] / 'LICENSE'}"),
    *("--set=data.tokenizer=bytes", "--set=train.batch_size=1"),
)


def seconds_until(checkout: Path, cache: str, marker: str, *arguments: str) -> float:
    """From a command's start to the first line of its output that has `marker`."""
    options: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    options |= {"cwd": checkout, "env": os.environ | {"MOE_CACHE_DIR": cache}}
    start = time.perf_counter()
    with subprocess.Popen([*MOE, *arguments], **options) as process:
        found = [time.perf_counter() - start for line in process.stdout or () if marker in line]
    if process.returncode or not found:
        sys.exit(f"error: moe {' '.join(arguments)} failed.")
    return found[0]


def waits(checkout: Path, name: str, folder: str) -> Iterator[tuple[str, float]]:
    until = functools.partial(seconds_until, checkout, f"{folder}/cache")

    def train(run: str, step: int, *more: str) -> float:
        command = "train", f"--hparams={name}", f"--run-dir={folder}/{run}", f"--steps={step}"
        return until(f"step {step}/", *command, *more)

    yield "moe --help", until("Commands", "--help")
    yield "To the first step, with no caches", train("a", 1)
    yield "To the first step, a second time", train("b", 1)
    yield "To the first step, resuming", train("b", 2)
    yield "To the first step, at another rate", train("c", 1, "--set=train.learning_rate=1e-4")
    for blocks in (5, 30):
        train(run := f"deep_{blocks}", 1, f"--set=model.layers=(global,moe)*{blocks}", *LITTLE_DATA)
        command = "decode", f"--run-dir={folder}/{run}", "--prompt=MARK", "--max-new-tokens=8"
        yield f"A first decode of {blocks} blocks", until("MARK", *command)


def report_waits(checkouts: list[Path], name: str, repeats: int) -> None:
    times: dict[str, Any] = collections.defaultdict(lambda: [[] for _ in checkouts])
    for _, (i, checkout) in itertools.product(range(repeats), enumerate(checkouts)):
        with tempfile.TemporaryDirectory() as folder:
            for title, seconds in waits(checkout, name, folder):
                times[title][i].append(seconds)
    for title, each in times.items():
        ours, *others = map(statistics.median, each)
        against = "".join(f", {ours / other:.2f} of the other's {other:.1f} s" for other in others)
        print(f"{title}: {ours:.1f} s{against}", flush=True)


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
    parser.add_argument("--against", type=Path, help="A checkout of another commit.")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    checkouts = [Path(__file__).resolve().parents[1], *filter(None, [args.against])]
    report_waits(checkouts, args.hparams, args.repeats)
    with tempfile.TemporaryDirectory() as folder:
        report_shares(args.hparams, folder)


if __name__ == "__main__":
    main()
