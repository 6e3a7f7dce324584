"""The process's memory, set up for a thread that makes and frees large tensors all day."""

import ctypes
import os
import platform

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def keep_freed_memory() -> None:
    """By default each large tensor goes back to the kernel, and the next layer faults it in again.

    Call it before starting the thread: one with an arena of its own gives memory back whatever is set.
    """
    # oneDNN, and torch's layer over it, each keep kernels for the last 1,024 shapes. Ours rarely come again.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "128")
    if _LIBC:
        _LIBC.mallopt(_M_ARENA_MAX, 1)
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


def release_freed_memory() -> None:
    """Gives the heap's free pages back to the kernel: those left by loading, and those between lasting objects."""
    if _LIBC:
        _LIBC.malloc_trim(0)
