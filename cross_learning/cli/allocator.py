"""Spare the command's process some of the cost of managing memory."""

import ctypes
import functools
import gc
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def keep_freed_memory() -> None:
    """Serve all blocks from the heap and never shrink it, unless the user has tuned the allocator.

    Otherwise every training step returns memory to the kernel and page-faults it in again. The setting holds for the
    whole process, so only the command calls it, and importing the package does not.
    """
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ
    )
    if platform.libc_ver()[0] == "glibc" and not tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


@functools.cache
def leave_imports_uncollected() -> None:
    """Once, hide what is alive from the garbage collector. A pass over torch's objects takes a third of a second."""
    gc.freeze()
