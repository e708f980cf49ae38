"""For each bucket, an open-addressed set of 64-bit entries. An entry's upper half gives its place.

All lie in one arena. A large one grows alone, so growth pauses for 1/256 of the ids at a time.
"""

import numpy as np
from numpy.typing import NDArray

from shoal.pserver.tables.memory import Growing
from shoal.tensors.row_kernels import bucket_counts, inline, kernel, lean_kernel, u64
from shoal.tensors.rows import BUCKETS, Ids

Arena = NDArray[np.uint64]
START, SIZE, COUNT, _MOST = range(4)  # a bucket's head

# Buckets fill at the same pace. With the same room they would all grow in the same step.
_ROOM = 1.2 + 0.3 * (np.arange(BUCKETS) * 97 % BUCKETS) / BUCKETS
_PAGE = 512  # entries
# Up to this many, all buckets move at once, since only whole pages can be given back.
_FEW = BUCKETS * 8 * _PAGE


class Entries:
    def __init__(self, most_load: float) -> None:
        self.heads = np.zeros((BUCKETS, 4), np.int64)
        self.heads[:, SIZE] = 1  # all share entry 0, which stays empty
        self._memory, self._end, self._most_load = Growing(np.uint64), 1, most_load
        self.nbytes = 0

    @property
    def arena(self) -> Arena:
        return self._memory.array

    def of(self, bucket: int) -> Arena:
        start, size = self.heads[bucket, :COUNT]
        own = self.arena[start : start + size]
        return own.compress(own > 0)

    def make_room(self, ids: Ids) -> None:
        if not _has_room(self.heads, ids):
            self.grow(bucket_counts(ids))

    def grow(self, more: Ids) -> None:
        """Make room for this many more in each bucket."""
        heads, counts = self.heads, self.heads[:, COUNT] + more
        sizes = np.where(counts, (counts + np.sqrt(counts)) * _ROOM // self._most_load + 2, 1)
        if sizes.sum() <= _FEW:
            end = self._move(np.arange(BUCKETS), sizes.astype(np.int64))
            self._memory.free(0, end)
        else:
            for bucket in np.flatnonzero(counts > heads[:, _MOST]):
                start, size = heads[bucket, :COUNT].tolist()
                self._move(np.array([bucket]), np.array([_in_pages(int(sizes[bucket]))]))
                self._memory.free(start, size)
        self.nbytes = 8 * int(heads[:, SIZE].sum())

    def _move(self, buckets: Ids, sizes: Ids) -> int:
        """To new pages at the arena's end. Return where those begin."""
        start = _in_pages(self._end)
        self._end = start + int(sizes.sum())
        self._memory.reserve(self._end)
        _rehash(self.heads, self.arena, buckets, sizes, start)
        self.heads[buckets, _MOST] = sizes * self._most_load
        return start


def _in_pages(count: int) -> int:
    return -(-count // _PAGE) * _PAGE


@inline
def home(head: Ids, entry: u64) -> int:
    return int(head[START] + np.int64((entry >> u64(32)) * u64(head[SIZE]) >> u64(32)))


@inline
def after(head: Ids, at: int) -> int:
    return at + 1 if at + 1 < head[START] + head[SIZE] else int(head[START])


@inline
def place(head: Ids, arena: Arena, entry: u64) -> None:
    at = home(head, entry)
    while arena[at]:
        at = after(head, at)
    arena[at] = entry
    head[COUNT] += 1


@lean_kernel
def remove(head: Ids, arena: Arena, hole: int) -> None:
    """Later entries move up, so that no search ends at the hole too early."""
    at = after(head, hole)
    while arena[at]:
        first = home(head, arena[at])
        if not (hole < first <= at if hole < at else first > hole or first <= at):
            arena[hole], hole = arena[at], at
        at = after(head, at)
    arena[hole] = 0
    head[COUNT] -= 1


@kernel
def _has_room(heads: Ids, ids: Ids) -> bool:
    return bool((heads[:, COUNT] + bucket_counts(ids) <= heads[:, _MOST]).all())


@lean_kernel
def _rehash(heads: Ids, arena: Arena, buckets: Ids, sizes: Ids, start: int) -> None:
    for i in range(buckets.size):
        head = heads[buckets[i]]
        old = arena[head[START] : head[START] + head[SIZE]]
        head[START], head[SIZE], head[COUNT] = start, sizes[i], 0
        for entry in old:
            if entry:
                place(head, arena, entry)
        start += sizes[i]
