"""Where results that can be made again are kept: tokenised data, and compiled programs."""

import os
import sys
from pathlib import Path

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
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or (jax and jax.config.jax_compilation_cache_dir):
        return
    options = {
        "JAX_COMPILATION_CACHE_DIR": str(cache_folder() / "compiled"),
        "JAX_COMPILATION_CACHE_MAX_SIZE": MAX_COMPILED_BYTES,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    for name in options.keys() - os.environ.keys():
        os.environ[name] = str(options[name])
        if jax:
            jax.config.update(name.lower(), options[name])
