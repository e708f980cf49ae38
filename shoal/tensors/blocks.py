"""Where each tensor lies in a lane's memory, and which of its blocks each shard holds."""

import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.proto import job_pb2

BLOCK = 1 << 14  # elements
# As torch aligns its own tensors: the bits that BLAS gives can depend on alignment.
_ALIGNMENT = 64
# numpy lacks these dtypes, so it holds their bits as integers.
CARRIERS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


class Piece(NamedTuple):
    """A run of one tensor's blocks, in elements, and its place in a lane's memory, in bytes."""

    tensor: int
    start: int
    stop: int
    offset: int
    size: int


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(CARRIERS.get(name, name))


def length_of(tensor: job_pb2.Tensor) -> int:
    return math.prod(tensor.shape)


def is_frozen(tensor: job_pb2.Tensor) -> bool:
    """Such a weight stays in the trainers."""
    return not (tensor.buffer or tensor.HasField("group"))


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def lazy_memory(size: int, *, huge_pages: bool = False) -> memoryview:
    """Zeroed, page-aligned memory that costs nothing until it is written."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    if huge_pages:
        prefer_huge_pages(memory)
    return memoryview(memory)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # the kernel has no huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)


def raw(array: NDArray[Any]) -> memoryview:
    """The bytes of a contiguous array."""
    return array.reshape(-1).view(np.uint8).data


class Layout:
    def __init__(self, tensors: Sequence[job_pb2.Tensor]) -> None:
        self.counts = [0 if is_frozen(tensor) else length_of(tensor) for tensor in tensors]
        self.dtypes = [numpy_dtype(tensor.dtype) for tensor in tensors]
        self._units = [tensor.unit for tensor in tensors]
        self.offsets, end = [0] * len(tensors), 0
        # Trained tensors come first, so that one pass can check all gradients.
        for trained in (True, False):
            for number, tensor in enumerate(tensors):
                if tensor.HasField("group") == trained:
                    self.offsets[number] = end
                    end += aligned(self.counts[number] * self.dtypes[number].itemsize)
            if trained:
                self.trained_size = end
        self.size = max(end, _ALIGNMENT)

    def pieces(self, slots: int) -> list[list[Piece]]:
        """For each slot, an even share of every tensor. Odd blocks and units go to the least loaded."""
        held: list[list[Piece]] = [[] for _ in range(slots)]
        load, homes = [0] * slots, dict[int, int]()
        for tensor, count in enumerate(self.counts):
            holders = sorted(range(slots), key=load.__getitem__)
            if unit := self._units[tensor]:
                holders = [homes.setdefault(unit, holders[0])]
            each, odd = divmod(-(-count // BLOCK), len(holders))
            width, start = self.dtypes[tensor].itemsize, 0
            for rank, slot in enumerate(holders):
                stop = min(count, start + (each + (rank < odd)) * BLOCK)
                if stop > start:
                    offset, size = self.offsets[tensor] + start * width, (stop - start) * width
                    held[slot].append(Piece(tensor, start, stop, offset, size))
                    load[slot] += size
                start = stop
        return held
