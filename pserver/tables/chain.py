"""The files that have a shard's rows, a base and deltas, and how a checkpoint adds to them."""

from collections.abc import Iterator, Sequence
from itertools import chain

from shoal.checkpoint.tables.files import file_ranges, within, write_rows
from shoal.files import Location
from shoal.proto.job_pb2 import RowFile
from shoal.pserver.tables.marks import AFTER_BASE, EVERY, NEW
from shoal.pserver.tables.snapshot import Guard, TableSnapshot
from shoal.pserver.tables.table import ShardTable

MOST_DELTAS = 8  # of one bucket


class Chain:
    """A delta builds only on files that the master names, and that this shard has read or written."""

    def __init__(
        self,
        tables: Sequence[ShardTable],
        buckets: range,
        files: Sequence[RowFile],
        base_bytes: int,
    ) -> None:
        """`base_bytes` is what its base's rows would take in memory, evicted ones too."""
        self._tables, self._buckets = tables, buckets
        self._committed = _names(files)
        self._written: list[str] | None = None  # by the last snapshot, if that got so far
        self._base_bytes = base_bytes
        self._new_base_bytes: int | None = None  # if the last snapshot was of a base

    def snapshot(self, last: Sequence[RowFile]) -> "RowSnapshot":
        """`last` has the files of the job's last checkpoint."""
        files = within(last, self._buckets)
        if committed := self._is_committed(files):
            self._committed = _names(files)
        if (base := self._new_base_bytes is not None) and committed:
            self._base_bytes = self._new_base_bytes or 0
        sizes = dict.fromkeys((NEW, AFTER_BASE, EVERY), 0)
        for table in self._tables:
            counts = table.marks.settle(committed=committed, base=base)
            for choice, count in counts.items():
                sizes[choice] += 4 * table.store.stride * count
        builds = files and _names(files) == self._committed
        choice = _choose(files, sizes) if builds and self._base_bytes <= 2 * sizes[EVERY] else EVERY
        kept = [f for f in files if choice == NEW or (choice == AFTER_BASE and not f.delta)]
        ranges = file_ranges(self._buckets, sizes[choice], sizes[EVERY])
        self._written, self._new_base_bytes = None, sizes[EVERY] if choice == EVERY else None
        snapshots = [TableSnapshot(table, choice) for table in self._tables]
        return RowSnapshot(snapshots, kept, ranges if sizes[choice] or not kept else [])

    def note_written(self, files: Sequence[RowFile]) -> None:
        self._written = _names(files)

    def _is_committed(self, files: Sequence[RowFile]) -> bool:
        return _names(files) == self._written


class RowSnapshot:
    def __init__(
        self, tables: Sequence[TableSnapshot], kept: list[RowFile], ranges: Sequence[range]
    ) -> None:
        self._tables, self._kept, self._ranges = tables, kept, ranges

    @property
    def copied_bytes(self) -> int:
        return sum(table.copied_bytes for table in self._tables)

    def write(self, folder: Location, guard: Guard) -> list[RowFile]:
        """Return all the files that the checkpoint has for this shard's buckets."""
        return [*self._kept, *self._write_new(folder, guard)] if self._tables else []

    def end(self) -> None:
        for table in self._tables:
            table.end()

    def _write_new(self, folder: Location, guard: Guard) -> Iterator[RowFile]:
        for table in self._tables if self._ranges else ():
            table.divide(self._ranges, guard)
        for number, buckets in enumerate(self._ranges):
            runs = chain.from_iterable(t.runs(number, buckets.start, guard) for t in self._tables)
            yield write_rows(folder, buckets, runs, delta=bool(self._kept))


def _choose(files: Sequence[RowFile], sizes: dict[int, int]) -> int:
    """One more delta, or else one in place of all, unless that has too much to be worth it."""
    deltas = [file for file in files if file.delta]
    depth = max(len(within(deltas, range(f.first_bucket, f.first_bucket + 1))) for f in files)
    weight = sum(file.part.size for file in deltas) + sizes[NEW]
    if not sizes[NEW] or (depth < MOST_DELTAS and 2 * sizes[NEW] < sizes[EVERY] > weight):
        return NEW
    return AFTER_BASE if 2 * sizes[AFTER_BASE] < sizes[EVERY] else EVERY


def _names(files: Sequence[RowFile]) -> list[str]:
    return [file.part.file for file in files]
