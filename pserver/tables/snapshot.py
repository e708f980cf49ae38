"""Some of a table's rows as they were at a barrier, which are written while training goes on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.parts import Run
from shoal.checkpoint.tables.fields import bucket_of, keys
from shoal.checkpoint.tables.layers import spans
from shoal.pserver.tables.store import ID_WORDS, RowStore
from shoal.pserver.tables.table import ShardTable
from shoal.tensors.rows import Ids, Values

# Holds off the shard's pushes. It raises if the snapshot has been given up.
Guard = Callable[[], AbstractContextManager[object]]

_SCANNED_ROWS = 1 << 18


class TableSnapshot:
    """A row that is about to change is first copied aside. Training is held off a chunk at a time."""

    def __init__(self, table: ShardTable, choice: int) -> None:
        self._table, self._rows = table, table.store.end
        # By the row's number, since an evicted row goes to another id.
        self._aside = RowStore(ID_WORDS + table.store.stride)
        # The rows that were copied aside before the search for unwritten ones had come to them.
        self._early: list[Ids] = []
        self._searched = 0
        self._by_file: list[list[NDArray[np.uint32]]] = []
        table.marks.choose(choice)
        table.on_overwrite = self._copy_aside

    @property
    def copied_bytes(self) -> int:
        return self._aside.nbytes

    def end(self) -> None:
        self._table.on_overwrite = None

    def divide(self, files: Sequence[range], guard: Guard) -> None:
        """Find the rows of each file."""
        table, stops = self._table, [buckets.stop for buckets in files]
        self._by_file = [[] for _ in files]
        while self._early or self._searched < self._rows:
            with guard():
                span = slice(self._searched, self._searched + _SCANNED_ROWS)
                rows = np.concatenate([table.marks.unwritten(span), *self._early])
                ids, self._searched, self._early = self._ids_of(rows), span.stop, []
            file = np.searchsorted(stops, range(stops[-1]), "right").astype("u1")[bucket_of(ids)]
            ends = np.bincount(file, minlength=len(files)).cumsum()
            in_order = rows.astype(np.uint32)[np.argsort(file, kind="stable")]
            for found, own in zip(self._by_file, np.split(in_order, ends[:-1]), strict=True):
                found.append(own)

    def runs(self, file: int, first_bucket: int, guard: Guard) -> Iterator[Run]:
        table, stride = self._table, self._table.store.stride
        rows = np.concatenate([np.empty(0, np.int64), *self._by_file[file]])
        ids, chunks = np.empty_like(rows), list(spans(0, len(rows), stride))
        for span in chunks:
            with guard():
                ids[span] = self._ids_of(rows[span])
        rows, words = rows[np.argsort(keys(ids))], np.empty((len(rows), stride), np.float32)
        for span in chunks:
            with guard():
                self._read(rows[span], words[span])
                table.marks.note_written(rows[span])

        def read(column: NDArray[Any]) -> Iterator[NDArray[Any]]:
            return (column[span] for span in chunks)

        for name, column in table.columns(words).items() if len(rows) else ():
            values = table.fields[name].chunked(len(rows), partial(read, column))
            yield Run(table.name, name, first_bucket, values)

    def _ids_of(self, rows: Ids) -> Ids:
        self._read(rows, words := np.empty((len(rows), ID_WORDS), np.float32))
        return words.view(np.int64)[:, 0]

    def _read(self, rows: Ids, out: Values) -> None:
        """The first words of these rows, as they were at the barrier."""
        self._table.store.read(rows, 0, out)
        if (changed := np.flatnonzero(~self._table.marks.are_unwritten(rows))).size:
            copies = np.empty((len(changed), out.shape[1]), np.float32)
            self._aside.read(self._aside.find(rows[changed]), ID_WORDS, copies)
            out[changed] = copies

    def _copy_aside(self, rows: Ids) -> None:
        added = self._aside.add(rows)
        self._aside.matrix()[added, ID_WORDS:] = self._table.store.matrix().take(rows, 0)
        if (early := rows[rows >= self._searched]).size:
            self._early.append(early)
