"""Runs the checks of checks.py and the benchmarks on this machine's accelerator."""

import argparse
import configparser
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
CHECKS_END, BENCH_END, ALL_END = 0.55, 0.8, 0.97
"""As shares of the time, so that a slow part leaves some to the next."""
PROBE = """import jax
from tests.device.checks import CHECKS
print(jax.default_backend(), len(jax.devices()), jax.devices()[0].device_kind, sep="\\n")
print(*CHECKS)"""


class Outcome(NamedTuple):
    name: str
    fault: str
    seconds: float
    out: str = ""
    err: str = ""

    def __str__(self):
        verdict = f"FAILED: {self.fault}" if self.fault else "passed"
        return f"{self.name:28}{self.seconds:5.0f} s  {verdict}"


def run(name, arguments, deadline, **variables):
    """In a process of its own, so that a fault or a hang on the device ends nothing else."""
    if (start := time.monotonic()) >= deadline:
        return Outcome(name, "no time was left to start it", 0)
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=deadline - start)
            fault = f"it exited with {process.returncode}" if process.returncode else ""
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            (out, err), fault = process.communicate(), "it ran out of time"
    print(outcome := Outcome(name, fault, time.monotonic() - start, out, err), file=sys.stderr)
    return outcome


def stand_in_for_an_install(folder):
    """Makes this checkout's problems and sets importable from `folder`, as `pip install` would."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package, source in settings["tool"]["setuptools"]["package-dir"].items():
        (folder / package).symlink_to(ROOT / source)
    project = settings["project"]
    (info := folder / f"moe_transformer-{project['version']}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    points = configparser.ConfigParser()
    points.read_dict(project["entry-points"])
    with (info / "entry_points.txt").open("w") as file:
        points.write(file)


def report(machine, outcomes):
    failed = [outcome.name for outcome in outcomes if outcome.fault]
    lines = [machine, "", *map(str, outcomes), ""]
    for outcome in outcomes:
        notes = [n for n in outcome.err.splitlines() if outcome.fault or n.startswith("Not timing")]
        shown = outcome.out.splitlines() + notes[-40:]
        lines += [f"== {outcome.name}", *shown, ""] if shown else []
    return "\n".join([*lines, f"FAILED: {', '.join(failed)}" if failed else "All passed.", ""])


def main(scratch):
    parser = argparse.ArgumentParser("scripts/test --device", description=__doc__)
    parser.add_argument("only", nargs="*", help="the names of some checks, bench or bench_experts")
    parser.add_argument("--report", type=Path, default=Path("device-report.txt"))
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--cpu", action="store_true", help="go on without an accelerator")
    args, start = parser.parse_args(), time.monotonic()
    checks_end, bench_end, all_end = (
        start + 60 * args.minutes * share for share in (CHECKS_END, BENCH_END, ALL_END)
    )

    stand_in_for_an_install(scratch)
    sys.path.insert(0, str(scratch))
    os.environ["MOE_CACHE_DIR"] = str(scratch / "cache")

    probe = run("imports", ["-c", PROBE], checks_end, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    if probe.fault:
        sys.exit(f"{probe.err}error: JAX or this package does not load.")
    platform, count, kind, checks = probe.out.splitlines()[-4:]
    if platform == "cpu" and not args.cpu:
        sys.exit('error: JAX sees no accelerator. It needs pip install ".[gpu]" or ".[tpu]".')
    known = [*checks.split(), "bench", "bench_experts"]
    if unknown := set(args.only) - set(known):
        parser.error(f"there is no check {min(unknown)}. There are {', '.join(known)}.")
    names = [name for name in known if name in (args.only or known)]

    def check(name, deadline=checks_end, shares_device=True):
        variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if shares_device else {}
        with tempfile.TemporaryDirectory() as folder:
            arguments = ["-m", "tests.device.checks", name, folder]
            return run(name, arguments, deadline, **variables)

    # Their time is the compiler's, so they share a GPU. A TPU takes one process.
    workers = 1 if platform == "tpu" else min(max((os.cpu_count() or 1) // 2, 2), 8)
    with ThreadPoolExecutor(workers) as pool:
        outcomes = list(pool.map(check, [name for name in names if "bench" not in name]))
        if "bench" in names:
            outcomes.append(check("bench", bench_end, shares_device=False))
    if "bench_experts" in names:
        shape = ["--shape", "16384,2048,1024,64,8" if platform != "cpu" else "1024,256,256,8,2"]
        outcomes.append(run("bench_experts", ["scripts/bench_experts.py", *shape], all_end))
    args.report.write_text(text := report(f"{count} x {kind}", outcomes))
    print(text, end="")
    sys.exit(any(outcome.fault for outcome in outcomes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
