"""Memory for a table, which grows with it."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.tensors.blocks import prefer_huge_pages

_HUGE_PAGES_FROM = 4 << 20


class Growing:
    """An array that grows by remapping, with no copy. No other view of it may be alive then."""

    def __init__(self, dtype: type) -> None:
        self._memory = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
        self.array: NDArray[Any] = np.frombuffer(self._memory, dtype)

    def reserve(self, count: int) -> None:
        """Memory costs nothing until it is written."""
        if count > self.array.size:
            dtype, needed = self.array.dtype, count * self.array.itemsize
            del self.array
            self._memory.resize(-(-(needed + needed // 4) // mmap.PAGESIZE) * mmap.PAGESIZE)
            self.array = np.frombuffer(self._memory, dtype)
            if needed >= _HUGE_PAGES_FROM:
                prefer_huge_pages(self._memory)

    def free(self, start: int, count: int) -> None:
        size, page = self.array.itemsize, mmap.PAGESIZE
        first, end = -(-start * size // page) * page, (start + count) * size // page * page
        if first < end:
            self._memory.madvise(mmap.MADV_DONTNEED, first, end - first)
