"""Where results that can be made again are kept: tokenised data, and compiled programs."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import platformdirs

MAX_COMPILED_BYTES = 2**31


def cache_folder() -> Path:
    default = platformdirs.user_cache_dir("moe-transformer")
    return Path(os.environ.get("MOE_CACHE_DIR") or default).expanduser()


def keep_compiled_programs() -> None:
    """Turns JAX's compilation cache on, unless the user has already given it a place.

    Programs are code, so they never go in a run directory.
    """
    jax = sys.modules.get("jax")  # A command calls this before JAX loads, and a script after.
    given = jax.config.jax_compilation_cache_dir if jax else None
    given = given or os.environ.get("JAX_COMPILATION_CACHE_DIR")
    options: dict[str, Any] = {}
    if given is None and _simulates_devices(jax):
        return
    if given is None:
        _trim(folder := cache_folder() / "compiled")
        options["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        options["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = 0
    elif "://" in given:  # JAX would hand it to XLA's autotuning cache, which reads no bucket.
        options["JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES"] = "none"
    for name in options.keys() - os.environ.keys():
        os.environ[name] = str(options[name])
        if jax:
            jax.config.update(name.lower(), options[name])


def _simulates_devices(jax: Any) -> bool:
    """On a mesh of CPUs, a program from the cache can run its collectives in another order on
    each device, and hang. A freshly compiled one does not."""
    count = jax.config.jax_num_cpu_devices if jax else os.environ.get("JAX_NUM_CPU_DEVICES", 1)
    return int(count) > 1 or "force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")


def _trim(folder: Path) -> None:
    """Deletes the programs that were used least recently, beyond the limit.

    Under JAX's own limit every read takes one lock, on which many tasks on NFS time out.
    """
    with contextlib.suppress(OSError):  # Another process may be trimming too.
        entries = [(path.stat(), path) for path in folder.glob("*-cache")]
        total = 0
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_atime):
            if (total := total + stat.st_size) > MAX_COMPILED_BYTES:
                path.unlink()
