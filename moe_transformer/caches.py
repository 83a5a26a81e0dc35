"""Where results that can be made again are kept: tokenised data, and compiled programs."""

import os
from pathlib import Path

import platformdirs

MAX_COMPILED_BYTES = 2**31


def cache_folder() -> Path:
    default = platformdirs.user_cache_dir("moe-transformer")
    return Path(os.environ.get("MOE_CACHE_DIR") or default).expanduser()


def keep_compiled_programs() -> None:
    """Call it before JAX loads. They are code, so they never go in a run directory."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_folder() / "compiled")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_COMPILED_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
