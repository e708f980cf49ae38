"""Rows of 4-byte words, which are found by the id in their first two.

An entry of the index is the lower half of the id's key, and then its row + 1.
"""

import numpy as np

from shoal.pserver.tables.entries import Arena, Entries, after, home, place, remove
from shoal.pserver.tables.memory import Growing
from shoal.tensors.prefetch import AHEAD, prefetch, prefetch_row
from shoal.tensors.row_kernels import bucket, inline, key, lean_kernel, u64
from shoal.tensors.rows import Ids, Values

MOST_ROWS = 2**32 - 2
ID_WORDS = 2
_MOST_LOAD = 0.7


class RowStore:
    def __init__(self, words: int) -> None:
        self.stride = words + words % 2  # so that ids are aligned
        self.index, self._memory = Entries(_MOST_LOAD), Growing(np.float32)
        self._free, self._free_rows = Growing(np.int64), 0
        self.end = 0  # of the rows that have ever been used

    @property
    def rows(self) -> int:
        return self.end - self._free_rows

    @property
    def nbytes(self) -> int:
        return 4 * self.stride * self.end + 8 * self._free_rows + self.index.nbytes

    @property
    def words(self) -> Values:
        return self._memory.array

    def matrix(self) -> Values:
        return self.words[: self.end * self.stride].reshape(-1, self.stride)

    def find(self, ids: Ids) -> Ids:
        """-1 for an id that has no row."""
        rows = np.empty(len(ids), np.int64)
        _find(self.index.heads, self.index.arena, self.words, self.stride, ids, rows)
        return rows

    def add(self, ids: Ids) -> Ids:
        """Give rows to these ids, which must be new. The rows' other words may hold anything."""
        rows = np.arange(
            self.end - (reused := min(len(ids), self._free_rows)), self.end - reused + len(ids)
        )
        if reused:
            self._free_rows -= reused
            rows[:reused] = self._free.array[self._free_rows :][:reused]
        self.end += len(ids) - reused
        self._memory.reserve(self.end * self.stride)
        self.index.make_room(ids)
        _add(self.index.heads, self.index.arena, self.words, self.stride, ids, rows)
        return rows

    def release(self, rows: Ids) -> None:
        """Let `add` use these rows again, which `forget` has taken out of the index."""
        self._free.reserve(end := self._free_rows + len(rows))
        self._free.array[self._free_rows : end], self._free_rows = rows, end

    def read(self, rows: Ids, first_word: int, out: Values) -> None:
        """Where a row is -1, `out` is left as it is."""
        _read(self.words, self.stride, rows, first_word, out)


@inline
def row_in(entry: u64) -> int:
    return int(np.int64(entry & u64(0xFFFFFFFF))) - 1


@lean_kernel
def forget(head: Ids, arena: Arena, hashed: u64, row: int) -> None:
    at = home(head, hashed << u64(32))
    while row_in(arena[at]) != row:
        at = after(head, at)
    remove(head, arena, at)


@lean_kernel
def _add(heads: Ids, arena: Arena, words: Values, stride: int, ids: Ids, rows: Ids) -> None:
    stored = words.view(np.int64)
    for i in range(ids.size):
        hashed, stored[rows[i] * stride // 2] = key(ids[i]), ids[i]
        place(heads[bucket(hashed)], arena, hashed << u64(32) | u64(rows[i] + 1))


@inline
def _probe(heads: Ids, arena: Arena, stored: Ids, step: int, id: int, exact: bool) -> int:
    hashed = key(id)
    head, half = heads[bucket(hashed)], hashed << u64(32)
    at = home(head, half)
    while arena[at]:
        if arena[at] ^ half < u64(1 << 32) and (
            not exact or stored[row_in(arena[at]) * step] == id
        ):
            break
        at = after(head, at)
    return int(row_in(arena[at]))


@lean_kernel
def _find(heads: Ids, arena: Arena, words: Values, stride: int, ids: Ids, rows: Ids) -> None:
    """In passes, so that each can ask ahead for the memory that it needs."""
    stored, step = words.view(np.int64), stride // 2
    for i in range(ids.size):
        if i + 2 * AHEAD < ids.size:
            hashed = key(ids[i + 2 * AHEAD])
            prefetch(arena, home(heads[bucket(hashed)], hashed << u64(32)))
        rows[i] = _probe(heads, arena, stored, step, ids[i], False)
    for i in range(ids.size):
        if i + 2 * AHEAD < ids.size:
            prefetch(stored, rows[i + 2 * AHEAD] * step)
        if rows[i] >= 0 and stored[rows[i] * step] != ids[i]:
            rows[i] = _probe(heads, arena, stored, step, ids[i], True)


@lean_kernel
def _read(words: Values, stride: int, rows: Ids, first: int, out: Values) -> None:
    for i in range(rows.size):
        if i + AHEAD < rows.size:
            prefetch_row(words, rows[i + AHEAD] * stride + first, out.shape[1])
        if rows[i] >= 0:
            source, target = words[rows[i] * stride + first :], out[i]
            for column in range(target.size):
                target[column] = source[column]
