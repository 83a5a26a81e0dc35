"""Makes glibc keep freed memory for reuse.

XLA on a CPU allocates a step's temporaries afresh each time. glibc maps such large blocks and
returns them to the system, so every step would pay to fault all its pages in again.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From <malloc.h>.


def keep_freed_memory() -> None:
    """Call it before any thread starts: only the main arena can hold blocks above 64 MiB."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
