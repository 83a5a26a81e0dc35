"""Compiles src/ for this CPU and this jaxlib, once, into the cache."""

import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import jax
import jaxlib

from moe_transformer.caches import cache_folder

_log = logging.getLogger(__name__)
SOURCES = Path(__file__).parent / "src"
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-pthread", "-fPIC", "-fvisibility=hidden")


class BuildError(Exception):
    """Its message is one line."""


def compiler() -> list[str]:
    """`CXX` with its flags. It targets this very CPU, unless they name another."""
    try:
        command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise BuildError(f"CXX is not a command ({error})") from None
    if any(word.startswith(("-march=", "-mcpu=")) for word in command):
        return command
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return [*command, "-march=native" if is_x86 else "-mcpu=native"]


def library() -> Path:
    """The shared library. Of several processes that need it at once, one compiles."""
    command = compiler()
    # The predefined macros name the compiler's version and every instruction set that it will use.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    facts = [*command, *FLAGS, *sorted(macros.splitlines()), jaxlib.__version__]
    facts += [*platform.libc_ver(), *(p.read_text("utf-8") for p in sorted(SOURCES.iterdir()))]
    path = cache_folder() / "native" / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}.so"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _log.info("compiling the CPU kernels, once for this machine")
            headers = "-isystem", jax.ffi.include_dir()
            build([*command, *headers], sorted(SOURCES.glob("*.cc")), path, ["-shared"])
    return path


def build(command: Sequence[str], sources: Sequence[Path], out: Path, link: Sequence[str]) -> None:
    """Compiles the sources side by side and links them. `out` appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=out.parent) as folder:

        def compile_one(source: Path) -> str:
            _run([*command, *FLAGS, "-c", str(source), "-o", name := f"{folder}/{source.stem}.o"])
            return name

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, sources))
        _run([*command, *FLAGS, *link, *objects, "-o", linked := f"{folder}/linked"])
        Path(linked).replace(out)


def _run(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(f"{command[0]} did not start ({error.strerror})") from None
    if done.returncode:
        lines = [*done.stderr.splitlines(), f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise BuildError(f"{command[0]} failed ({cause.strip()})")
    return done.stdout
