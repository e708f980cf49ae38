"""Some of a table's rows as they were at a barrier, which are written while training goes on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.parts import Run
from shoal.checkpoint.tables import IDS, bucket_of, keys, rows_of, spans
from shoal.pserver.tables.table import ShardTable
from shoal.tensors.rows import Ids, Values

# Holds off the shard's pushes. It raises if the snapshot has been given up.
Guard = Callable[[], AbstractContextManager[object]]

_SCANNED_ROWS = 1 << 18


class TableSnapshot:
    """A row that is about to change is first copied aside. Training is held off a chunk at a time."""

    def __init__(self, table: ShardTable, choice: int) -> None:
        self._table, self._rows = table, table.rows
        self._aside = table.empty_like()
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
                ids, self._searched, self._early = table.ids_of(rows), span.stop, []
            file = np.searchsorted(stops, range(stops[-1]), "right").astype("u1")[bucket_of(ids)]
            ends = np.bincount(file, minlength=len(files)).cumsum()
            in_order = rows.astype(np.uint32)[np.argsort(file, kind="stable")]
            for found, own in zip(self._by_file, np.split(in_order, ends[:-1]), strict=True):
                found.append(own)

    def runs(self, file: int, first_bucket: int, guard: Guard) -> Iterator[Run]:
        table, dim = self._table, self._table.described.dim
        rows = np.concatenate([np.empty(0, np.int64), *self._by_file[file]])
        words = np.empty((len(rows), table.stride), np.float32)
        columns, chunks = table.columns(words), list(spans(0, len(rows), table.stride))
        for span in chunks:
            with guard():
                columns[IDS][span] = table.ids_of(rows[span])
        rows = rows[np.argsort(keys(columns[IDS]))]
        for span in chunks:
            with guard():
                self._read(rows[span], words[span])

        def read(field: str) -> Iterator[NDArray[Any]]:
            return (columns[field][span] for span in chunks)

        for field in columns if len(rows) else ():
            yield Run(
                table.described.name, field, first_bucket, rows_of(len(rows), dim, field, read)
            )

    def _read(self, rows: Ids, out: Values) -> None:
        self._table.read_whole(rows, out)
        if (changed := np.flatnonzero(~self._table.marks.note_written(rows))).size:
            copies = np.empty((len(changed), out.shape[1]), np.float32)
            self._aside.read_whole(self._aside.find(self._table.ids_of(rows[changed])), copies)
            out[changed] = copies

    def _copy_aside(self, rows: Ids) -> None:
        self._table.read_whole(rows, words := np.empty((len(rows), self._table.stride), np.float32))
        self._aside.put(self._table.columns(words), new=True)
        if (early := rows[rows >= self._searched]).size:
            self._early.append(early)
