"""Where results that can be made again are kept: tokenised data, and compiled programs."""

import os
import re
import time
import warnings
from pathlib import Path
from typing import Any

import platformdirs

MAX_COMPILED_BYTES = 2**31
_UNREADABLE = r"Error reading persistent compilation cache entry for '([\w.-]+)'"
LOADED = time.time() - 2
"""No module of the package was read before this, even by a file system's coarse clock."""


def cache_folder() -> Path:
    default = platformdirs.user_cache_dir("moe-transformer")
    return Path(os.environ.get("MOE_CACHE_DIR") or default).expanduser()


def keep_compiled_programs() -> None:
    """Call it before JAX loads. They are code, so they never go in a run directory."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_folder() / "compiled")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_COMPILED_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    show = warnings.showwarning

    def replace_damaged(message: Any, *rest: Any) -> None:
        """JAX warns of an entry that it cannot read, and compiles, but writes over none."""
        if not (found := re.match(_UNREADABLE, str(message))):
            return show(message, *rest)
        for path in Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob(f"{found[1]}-*"):
            path.unlink(missing_ok=True)
        return None

    warnings.showwarning = replace_damaged  # type: ignore[assignment]
    warnings.filterwarnings("always", _UNREADABLE)
