"""Makes glibc keep freed memory for reuse.

XLA on a CPU allocates a step's temporaries afresh each time. glibc maps such large blocks and
returns them to the system, so every step would pay to fault all its pages in again.
"""

import ctypes
import importlib.util
import os
import platform

# By the variable that a user would set: the parameter's number in <malloc.h>, and our value.
_SETTINGS = {
    "MALLOC_ARENA_MAX": (-8, 1),
    "MALLOC_MMAP_MAX_": (-4, 0),
    "MALLOC_TRIM_THRESHOLD_": (-1, -1),
}
_LARGE_BYTES = 2**27
_applied: set[str] = set()
_heap_end = 0


def keep_freed_memory() -> None:
    """Importing the package calls it. What a user has set stands.

    It must precede XLA's threads: each would get an arena of its own, and only the main arena can
    hold blocks above 64 MiB.
    """
    if platform.libc_ver()[0] == "glibc" and not _may_use_an_accelerator():
        for variable, setting in _SETTINGS.items():
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(*setting)
                _applied.add(variable)


def release_freed_memory() -> None:
    """After loading or compiling, which leave holes too small for a step's temporaries."""
    if "MALLOC_TRIM_THRESHOLD_" in _applied:
        ctypes.CDLL(None).malloc_trim(0)


def release_if_grown() -> None:
    """After a step. If a small object has split the hole that its temporaries reuse, the heap grows
    by a new one, and the old would stay in memory."""
    global _heap_end
    if "MALLOC_TRIM_THRESHOLD_" in _applied:
        sbrk = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_ssize_t)(("sbrk", ctypes.CDLL(None)))
        if _heap_end and sbrk(0) > _heap_end + _LARGE_BYTES:
            _heap_end = sbrk(0)
            release_freed_memory()
        _heap_end = _heap_end or sbrk(0)


def threads_share_an_arena() -> bool:
    """If so, threads that make many small objects, as a tokenizer's do, are slower than one."""
    return "MALLOC_ARENA_MAX" in _applied


def give_threads_arenas() -> None:
    """For a process that will run no model. glibc reads the limit when its first thread starts."""
    if threads_share_an_arena():
        ctypes.CDLL(None).mallopt(_SETTINGS["MALLOC_ARENA_MAX"][0], 2**10)
        _applied.remove("MALLOC_ARENA_MAX")


def _may_use_an_accelerator() -> bool:
    """There a step's arrays are not the host's, and its many threads would queue for one arena."""
    if first := os.environ.get("JAX_PLATFORMS", "").partition(",")[0]:
        return first != "cpu"
    return any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
