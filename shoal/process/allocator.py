"""Keeps glibc from returning each batch's buffers to the kernel."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_TUNING = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"}


def keep_freed_memory(most: int, *, one_arena: bool = False) -> None:
    """Otherwise the next batch faults the same pages in again, which can take a fifth of a step.

    Each thread's arena keeps its own, unless `one_arena` is asked for before threads start.
    A user who has tuned malloc is left alone.
    """
    if platform.libc_ver()[0] == "glibc" and _TUNING.isdisjoint(os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, min(most // 8, 32 << 20))  # glibc accepts no more
        mallopt(_M_TRIM_THRESHOLD, most)
        if one_arena and "MALLOC_ARENA_MAX" not in os.environ:
            mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """After work that is seldom done, whose buffers no batch needs."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
