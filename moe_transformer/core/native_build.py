"""Compiles kernels/native/src for this CPU and this jaxlib, once, into the cache.

It imports no JAX, so that a command can start it first.
"""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import logging
import os
import platform
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

from moe_transformer.core.caches import cache_folder

_log = logging.getLogger(__name__)
SOURCES = Path(__file__).parents[1] / "kernels" / "native" / "src"
FLAGS = (
    *("-std=c++17", "-O2", "-pthread", "-fPIC", "-fvisibility=hidden"),
    *("-fno-fast-math", "-ffp-contract=fast"),  # Whatever CXX says: `exp` relies on rounding.
)
_NO_CODE = ("-x", "c++", os.devnull)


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


def build_in_background() -> None:
    """So that the compiler works while JAX loads and the data is prepared, if a CPU is likely."""

    def quietly() -> None:
        with contextlib.suppress(BuildError, OSError):  # The first use meets it again, and reports.
            library()

    has_accelerator = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if not has_accelerator and os.environ.get("MOE_NATIVE") != "0":
        threading.Thread(target=quietly).start()


def library() -> Path:
    """The shared library. Of several processes that need it at once, one compiles."""
    command = compiler()
    # The predefined macros name the compiler's version and every instruction set that it will use.
    macros = _run([*command, "-dM", "-E", *_NO_CODE])
    sources = sorted([*SOURCES.glob("[!.]*.cc"), *SOURCES.glob("[!.]*.h")])
    facts = [*command, *FLAGS, *sorted(macros.splitlines()), importlib.metadata.version("jaxlib")]
    facts += [*platform.libc_ver(), *(p.read_text("utf-8") for p in sources)]
    path = cache_folder() / "native" / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}.so"
    if _is_intact(path):
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not _is_intact(path):
            _log.info("compiling the CPU kernels, once for this machine")
            headers = (
                "-isystem",
                str(importlib.metadata.distribution("jaxlib").locate_file("jaxlib/include")),
            )
            build(
                [*command, *headers], [p for p in sources if p.suffix == ".cc"], path, ["-shared"]
            )
            path.with_suffix(".sha256").write_bytes(_digest(path))
    return path


def _is_intact(path: Path) -> bool:
    """Loading a damaged library can crash the process."""
    stored = path.with_suffix(".sha256")
    return path.exists() and stored.exists() and stored.read_bytes() == _digest(path)


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def build(command: Sequence[str], sources: Sequence[Path], out: Path, link: Sequence[str]) -> None:
    """Compiles and links the sources. `out` appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=out.parent) as folder:

        def compile_half(half: int) -> str:
            """As one unit, as the system's headers take longer to read than any of our files."""
            unit = [word for source in sources[half::2] for word in ("-include", str(source))]
            _run([*command, *FLAGS, *unit, "-c", *_NO_CODE, "-o", name := f"{folder}/{half}.o"])
            return name

        with ThreadPoolExecutor() as pool:
            objects = list(pool.map(compile_half, range(2)))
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
