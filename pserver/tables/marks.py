"""A byte for each of a table's rows, which says what checkpoints lack the row."""

import numpy as np
from numpy.typing import NDArray

from shoal.pserver.tables.memory import Growing
from shoal.tensors.row_kernels import kernel
from shoal.tensors.rows import Ids

CHANGED = 1  # since the last snapshot
UNSURE = 2  # it was new in the last snapshot, which may never be committed
AFTER_BASE = 4  # changed since the last committed base
FREE = 8  # it has been evicted, and no id has it now
UNWRITTEN = 16  # the snapshot that is being written needs it as it is
NEW = CHANGED | UNSURE
EVERY = 0

_STATES = np.arange(32, dtype=np.uint8)


class Marks:
    def __init__(self) -> None:
        self._memory, self._rows = Growing(np.uint8), 0

    def grow(self, rows: int) -> None:
        self._memory.reserve(rows)
        self._rows = rows

    def note_in_delta(self, rows: Ids) -> None:
        self._view()[rows] = AFTER_BASE

    def note_changing(self, rows: Ids) -> Ids:
        """Return those that the snapshot has yet to write."""
        return _change(self._view(), rows)

    def note_free(self, rows: Ids) -> None:
        self._view()[rows] = FREE

    def settle(self, *, committed: bool, base: bool) -> dict[int, int]:
        """Take in how the last snapshot has ended. Return how many rows each choice would take."""
        after = _STATES & ~np.uint8(UNWRITTEN | UNSURE * committed)
        if committed and base:
            after = after & FREE | (after & CHANGED) * np.uint8(CHANGED | AFTER_BASE)
        counts = _replace(self._view(), after)
        return {choice: int(counts[_chosen(choice)].sum()) for choice in (NEW, AFTER_BASE, EVERY)}

    def choose(self, choice: int) -> None:
        """Begin a snapshot of the rows that are NEW, those AFTER_BASE, or EVERY one."""
        after = _STATES & (AFTER_BASE | FREE) | UNSURE * _chosen(NEW) | UNWRITTEN * _chosen(choice)
        _replace(self._view(), after.astype(np.uint8))

    def unwritten(self, span: slice) -> Ids:
        return np.flatnonzero(self._view()[span] >= UNWRITTEN) + (span.start or 0)

    def are_unwritten(self, rows: Ids) -> NDArray[np.bool_]:
        return self._view()[rows] >= UNWRITTEN

    def note_written(self, rows: Ids) -> None:
        self._view()[rows] &= ~np.uint8(UNWRITTEN)

    def _view(self) -> NDArray[np.uint8]:
        return self._memory.array[: self._rows]


def _chosen(choice: int) -> NDArray[np.bool_]:
    return (_STATES & choice > 0) if choice != EVERY else _STATES & FREE == 0


@kernel
def _change(marks: NDArray[np.uint8], rows: Ids) -> Ids:
    unwritten, count = np.empty_like(rows), 0
    for row in rows:
        unwritten[count] = row
        count += marks[row] >= UNWRITTEN
        marks[row] = marks[row] & UNSURE | CHANGED | AFTER_BASE
    return unwritten[:count]


@kernel
def _replace(marks: NDArray[np.uint8], after: NDArray[np.uint8]) -> Ids:
    """Return how many there are of each mark then."""
    counts = np.zeros((4, after.size), np.int64)  # one would make each step wait for the last
    for row in range(marks.size):
        marks[row] = mark = after[marks[row]]
        counts[row & 3, mark] += 1
    total: Ids = counts.sum(0)
    return total
