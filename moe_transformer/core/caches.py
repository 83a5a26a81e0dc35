"""Where results that can be made again are kept: tokenised data, and compiled programs."""

import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import platformdirs

MAX_COMPILED_BYTES = 2**31
_UNREADABLE = r"Error reading persistent compilation cache entry for '([\w.-]+)'"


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


def replace_damaged_programs() -> None:
    """JAX warns of an entry that it cannot read, and compiles, but never writes over one."""
    show = warnings.showwarning

    def on_warning(message: Any, *rest: Any) -> None:
        found = re.match(_UNREADABLE, str(message))
        if not (found and _delete_damaged(found[1])):
            show(message, *rest)

    warnings.showwarning = on_warning  # type: ignore[assignment]
    warnings.filterwarnings("always", _UNREADABLE)


def _delete_damaged(program: str) -> bool:
    """Whether an entry of this name was damaged. A busy lock gives the same warning."""
    from jax._src.compilation_cache import decompress_executable

    damaged = []
    for path in Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob(f"{program}-*-cache"):
        try:
            decompress_executable(path.read_bytes())
        except OSError:
            continue  # It has been evicted meanwhile, or is another user's.
        except Exception:  # Its type depends on which compression library JAX found.
            damaged.append(path)
    for path in damaged:
        path.unlink(missing_ok=True)
    return bool(damaged)
