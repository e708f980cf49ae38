"""A table's hash index, from ids to row numbers.

Each bucket is an open-addressed table of its own in one arena, and doubles alone, so growth pauses
for 1/256 of the ids at a time. An entry is the low half of the id's key, and then its row + 1.
"""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.pserver.optim.prefetch import AHEAD, prefetch
from shoal.tensors.blocks import prefer_huge_pages
from shoal.tensors.row_kernels import bucket, bucket_counts, inline, kernel, key, u64
from shoal.tensors.rows import BUCKETS, Ids

MOST_ROWS = 2**32 - 2

Entries = NDArray[np.uint64]
_START, _SIZE, _COUNT = range(3)
_LOW = u64(0xFFFFFFFF)
# Buckets fill at the same pace. With one limit they would all double in the same step.
_MOST_LOAD = 0.4 * 2 ** (np.arange(BUCKETS) * 97 % BUCKETS / BUCKETS)
_HUGE_PAGES_FROM = 4 << 20


class Growing:
    """An array that grows by remapping, with no copy. No view of it may be alive then."""

    def __init__(self, dtype: type) -> None:
        self._dtype, self._memory = np.dtype(dtype), mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)

    def view(self) -> NDArray[Any]:
        return np.frombuffer(self._memory, self._dtype)

    def reserve(self, count: int) -> None:
        """Memory costs nothing until it is written."""
        if (needed := count * self._dtype.itemsize) > len(self._memory):
            self._memory.resize(-(-(needed + needed // 4) // mmap.PAGESIZE) * mmap.PAGESIZE)
            if needed >= _HUGE_PAGES_FROM:
                prefer_huge_pages(self._memory)

    def free(self, start: int, count: int) -> None:
        size, page = self._dtype.itemsize, mmap.PAGESIZE
        first, end = -(-start * size // page) * page, (start + count) * size // page * page
        if first < end:
            self._memory.madvise(mmap.MADV_DONTNEED, first, end - first)


class Index:
    """`stored` is each row's id. The table keeps it, beside the row's values."""

    def __init__(self) -> None:
        self._buckets = np.zeros((BUCKETS, 3), np.int64)
        self._buckets[:, _SIZE] = 1  # all share entry 0, which stays empty
        self._entries, self._end = Growing(np.uint64), 1
        self.rows = 0

    @property
    def nbytes(self) -> int:
        return 8 * int(self._buckets[:, _SIZE].sum())

    def find(self, ids: Ids, stored: Ids) -> Ids:
        """-1 for an id that has no row."""
        rows: Ids = _find(self._buckets, self._entries.view(), stored, ids)
        return rows

    def add(self, ids: Ids, stored: Ids) -> Ids:
        """Give the next rows to these ids, which must be new. `stored` must have room."""
        counts = self._buckets[:, _COUNT] + bucket_counts(ids)
        for number in np.flatnonzero(counts > self._buckets[:, _SIZE] * _MOST_LOAD):
            self._grow(int(number), counts[number])
        _add(self._buckets, self._entries.view(), stored, ids, self.rows)
        self.rows += len(ids)
        return np.arange(self.rows - len(ids), self.rows)

    def rows_of(self, bucket: int) -> NDArray[np.uint32]:
        start, size, _ = self._buckets[bucket]
        rows = self._entries.view()[start : start + size].astype(np.uint32)
        return rows[rows > 0] - np.uint32(1)

    def _grow(self, bucket: int, count: int) -> None:
        start, size, _ = self._buckets[bucket].tolist()
        new = 1 << max(3, int(count / _MOST_LOAD[bucket]).bit_length())
        self._entries.reserve(self._end + new)
        _rehash(self._entries.view(), start, size, self._end, new)
        self._entries.free(start, size)
        self._buckets[bucket, :_COUNT] = self._end, new
        self._end += new


@inline
def _place(entries: Entries, start: int, size: int, entry: u64) -> None:
    at = np.int64(entry >> u64(32)) & (size - 1)
    while entries[start + at]:
        at = (at + 1) & (size - 1)
    entries[start + at] = entry


@kernel
def _rehash(entries: Entries, start: int, size: int, new_start: int, new_size: int) -> None:
    for at in range(start, start + size):
        if entries[at]:
            _place(entries, new_start, new_size, entries[at])


@kernel
def _add(buckets: Ids, entries: Entries, stored: Ids, ids: Ids, first: int) -> None:
    for i in range(ids.size):
        hashed, stored[first + i] = key(ids[i]), ids[i]
        home = buckets[bucket(hashed)]
        _place(entries, home[_START], home[_SIZE], hashed << u64(32) | u64(first + i + 1))
        home[_COUNT] += 1


@kernel
def _probe(buckets: Ids, entries: Entries, stored: Ids, id: int, exact: bool) -> int:
    hashed = key(id)
    start, mask = buckets[bucket(hashed), _START], buckets[bucket(hashed), _SIZE] - 1
    at = np.int64(hashed & _LOW) & mask
    while entries[start + at]:
        entry = entries[start + at]
        row = int(np.int64(entry & _LOW)) - 1
        if entry >> u64(32) == hashed & _LOW and (not exact or stored[row] == id):
            return row
        at = (at + 1) & mask
    return -1


@kernel
def _find(buckets: Ids, entries: Entries, stored: Ids, ids: Ids) -> Ids:
    """In passes, so that each can ask ahead for the memory that it needs."""
    rows = np.empty(ids.size, np.int64)
    for i in range(ids.size):
        if i + 2 * AHEAD < ids.size:
            hashed = key(ids[i + 2 * AHEAD])
            start, mask = buckets[bucket(hashed), _START], buckets[bucket(hashed), _SIZE] - 1
            prefetch(entries, start + (np.int64(hashed & _LOW) & mask))
        rows[i] = _probe(buckets, entries, stored, ids[i], False)
    for i in range(ids.size):
        if i + 2 * AHEAD < ids.size:
            prefetch(stored, rows[i + 2 * AHEAD])
        if rows[i] >= 0 and stored[rows[i]] != ids[i]:
            rows[i] = _probe(buckets, entries, stored, ids[i], True)
    return rows
