"""Makes glibc keep freed memory for reuse.

XLA on a CPU allocates a step's temporaries afresh each time. glibc maps such large blocks and
returns them to the system, so every step would pay to fault all its pages in again.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From <malloc.h>.


def keep_freed_memory() -> None:
    """Importing the package calls it. A user who has tuned malloc keeps their own settings.

    It must precede XLA's threads: each would get an arena of its own, and only the main arena can
    hold blocks above 64 MiB.
    """
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
