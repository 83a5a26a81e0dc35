"""Runs each command on a usual input and on ten times as much, under a cap on memory and time.

It prints the time and the peak of the memory that is not a mapped file. Linux only.
"""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

MAX_SECONDS, MAX_BYTES = 300, 2 * 2**30
TINY = ["--hparams=attention_lm_moe_debug", "--set=model.layers=moe", "--problem=text_file"]
_rng = random.Random(0)
WORDS = ["".join(_rng.choices("etaoinshrdlu", k=_rng.randint(1, 8))) for _ in range(1000)]


def text(size: int, end: str = "\n") -> str:
    return "".join(" ".join(_rng.choices(WORDS, k=10)) + end for _ in range(size // 55))


def measure(*arguments: str) -> tuple[float, float]:
    return under_caps([sys.executable, "-m", "moe_transformer", *arguments])


def under_caps(command: list[str], max_bytes: float = MAX_BYTES) -> tuple[float, float]:
    """Its seconds, and the most MiB that it and its children held."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak = max(
                    peak, sum(m.rss - m.shared for m in map(psutil.Process.memory_info, family))
                )
            if peak > max_bytes or time.perf_counter() - start > MAX_SECONDS:
                process.kill()
            time.sleep(0.05)
    if process.returncode:
        sys.exit(f"error: {' '.join(command)} failed, or passed a cap.")
    return time.perf_counter() - start, peak / 2**20


def training(folder: Path, files: list[str]) -> list[str]:
    for split, contents in (("train", files), ("validation", [text(2000)])):
        (folder / "data" / split).mkdir(parents=True)
        for number, content in enumerate(contents):
            (folder / "data" / split / f"{number}.txt").write_text(content)
    return ["train", *TINY, f"--data={folder}/data", f"--run-dir={folder}/run", "--steps=2"]


def prompts(folder: Path, times: int) -> list[str]:
    (folder / "prompts.txt").write_text(text(55 * 1000 * times))
    return [
        "decode",
        "--run-dir=base/run",
        f"--from-file={folder}/prompts.txt",
        "--max-new-tokens=4",
    ]


def long_run(folder: Path, times: int) -> list[str]:
    """A run that has logged this many steps."""
    run, steps = shutil.copytree("base/run", folder / "run"), 5000 * times
    row = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    rows = (json.dumps(row | {"step": step}) + "\n" for step in range(1, steps + 1))
    (run / "metrics.jsonl").write_text("".join(rows))
    (run / "checkpoints/2").rename(run / f"checkpoints/{steps}")
    return ["train", f"--run-dir={run}", f"--steps={steps + 1}"]


CASES: dict[str, Callable[[Path, int], list[str]]] = {
    "a corpus of 10 MB": lambda folder, n: training(folder, [text(10**7 * n)]),
    "2,000 files": lambda folder, n: training(folder, [text(500) for _ in range(2000 * n)]),
    "a line of 5 MB": lambda folder, n: training(folder, [text(5 * 10**6 * n, " ")]),
    "1,000 prompts": prompts,
    "resuming after 5,000 rows": long_run,
}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["MOE_CACHE_DIR"] = f"{scratch}/cache"
        measure(*training(Path("base"), [text(10**4)]))
        measure("decode", "--run-dir=base/run", "--prompt=a")
        for name, prepare in CASES.items():
            results = []
            for times in (1, 10):
                results.append(measure(*prepare(Path(tempfile.mkdtemp(dir=scratch)), times)))
            line = "   ten times: ".join(f"{s:5.1f} s {mib:5.0f} MiB" for s, mib in results)
            print(f"{name:28}{line}", flush=True)


if __name__ == "__main__":
    main()
