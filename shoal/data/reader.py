"""Reads records by their numbers in the dataset."""

import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from shoal import urls
from shoal.data import storage
from shoal.data.catalog import Catalog
from shoal.data.formats.registry import format_of
from shoal.data.formats.scan import RecordFormat, fingerprint
from shoal.data.index import OFFSET, RECORDS, THREADS, copy_path, load_entries, load_header
from shoal.data.records import RecordColumns, RecordList, Records
from shoal.data.sizes import Groups
from shoal.errors import ShoalError, as_storage_error
from shoal.files import Location
from shoal.proto import job_pb2

Numbers = NDArray[np.int64]

_RANGE_BYTES = 4 << 20  # neighbouring spans are read together, up to about this much
_FETCH_BYTES = 32 << 20
_REMOTE_CHECK_SECONDS = 60.0


class Reader:
    """Raises ShoalError if the files' columns do not fit together."""

    def __init__(self, data: job_pb2.Data, catalog: Catalog, job_dir: Location) -> None:
        earlier = catalog.segment.columns
        self._catalog, self._format, self._dir = catalog, format_of(data), job_dir
        with as_storage_error("the dataset's index"), ThreadPoolExecutor(THREADS) as pool:
            names = [file.index for file in catalog.files]
            self.headers = list(pool.map(partial(load_header, job_dir), names))
        layouts: dict[str, str] = {}
        for header in self.headers:
            header.notes.layout = layouts.setdefault(header.notes.layout, header.notes.layout)
        self.bad_count = sum(len(header.notes.bad) for header in self.headers)
        self._checked: dict[int, tuple[storage.Version, float]] = {}
        self.columns: Any = None
        if isinstance(self._format, RecordFormat):
            self._parse = self._format.parser([header.notes for header in self.headers])
        else:
            from shoal.data.formats.columns import ColumnFormat, Columns

            paths = {earlier: "the stream"} if earlier else {}
            empty = not any(file.records for file in catalog.files)
            for file, header in zip(catalog.files, self.headers, strict=True):
                if header.notes.layout and (file.records or empty):
                    paths.setdefault(header.notes.layout, file.path)
            self.columns = Columns(cast(ColumnFormat, self._format), paths)
        self._row_groups = None
        self.groups: Groups | None = None
        if any(file.in_place for file in catalog.files):
            from shoal.data.row_groups import RowGroups

            self._row_groups = RowGroups(cast(Any, self._format), catalog.files, self.headers)
            self.groups = self._row_groups.sizes
        # Bounded because each mapped index holds a file descriptor.
        self._entries = lru_cache(maxsize=128)(partial(load_entries, job_dir))

    def bad_records(self) -> Iterator[tuple[str, str]]:
        """The file and the reason, for each that indexing has found."""
        for file, header in zip(self._catalog.files, self.headers, strict=True):
            yield from ((file.path, reason) for reason in header.notes.bad.values())

    def check_bad(self, most: int) -> None:
        """Refuse at once what indexing has already shown to be too many bad records."""
        if (count := self.bad_count) > most:
            path, reason = next(self.bad_records())
            raise ShoalError(
                f"{path!r} has a bad record at {reason.rstrip('.')}. The dataset has {count} of them, "
                f"and max_bad_records is {most}. Mend the files, or raise that."
            )

    def read(self, records: Numbers) -> Records:
        """The records, in the order asked for. The files are read in their own order."""
        order = np.argsort(records)
        if self._row_groups:
            in_groups = self._row_groups.read(records[order])
            return RecordColumns(self.columns.gather(in_groups, order), {})
        files, numbers = self._catalog.locate(records[order])
        pieces = [(int(files[start]), slice(start, stop)) for start, stop in _runs(files)]
        bad: dict[int, str] = {}
        for position, piece in pieces:
            if known := self.headers[position].notes.bad:
                pairs = zip(order[piece].tolist(), numbers[piece].tolist(), strict=True)
                bad |= {at: known[number] for at, number in pairs if number in known}
        runs = (
            (self.headers[position].notes.layout, spans, wanted)
            for position, piece in pieces
            for spans, wanted in self._read_spans(position, numbers[piece])
        )
        if not isinstance(format_ := self._format, RecordFormat):
            return RecordColumns(self.columns.gather(runs, order), bad)
        found: list[bytes] = []
        for _, spans, wanted in runs:
            found += map(format_.split(spans).__getitem__, wanted.tolist())
        return RecordList([found[at] for at in np.argsort(order).tolist()], self._parse, bad)

    def _read_spans(self, position: int, numbers: Numbers) -> Iterator[tuple[bytes, Numbers]]:
        """Runs of whole spans, each with the positions in it of the records that are wanted."""
        described, header = self._catalog.files[position], self.headers[position]
        with as_storage_error("the dataset's index"):
            index, path = self._entries(described.index, header.entries), described.path
        if header.notes.copied:
            if not self._catalog.segment.number:  # a stream needs only its copies
                self._check_original(position)
            path = str(copy_path(self._dir, described.index))
        spans = np.searchsorted(index[:, RECORDS], numbers, side="right") - 1
        apart = (np.diff(spans) > 1) | (np.diff(index[spans, OFFSET] // _RANGE_BYTES) > 0)
        starts = np.concatenate(([0], np.flatnonzero(apart) + 1))
        stops = np.append(starts[1:], len(numbers))
        before, after = index[spans[starts]], index[spans[stops - 1] + 1]
        fetches = (after[:, OFFSET] - before[:, OFFSET]).cumsum() // _FETCH_BYTES
        runs = list(zip(*(a.tolist() for a in (starts, stops, before, after)), strict=True))
        for group in (runs[start:stop] for start, stop in _runs(fetches)):
            with as_storage_error(repr(path)):
                fetched = storage.read_ranges(path, [(a[OFFSET], b[OFFSET]) for *_, a, b in group])
            for (start, stop, (first, begin, crc), end), data in zip(group, fetched, strict=True):
                if zlib.crc32(data, crc) != end[-1]:
                    remedy = "Delete it" if header.notes.copied else "Restore the file"
                    raise ShoalError(
                        f"{path!r} changed during the job, near byte {begin}. {remedy} and run the "
                        "job again."
                    )
                yield data, numbers[start:stop] - first

    def _check_original(self, position: int) -> None:
        """The copy would go on serving a file that has changed, but the job could not be resumed."""
        described, now = self._catalog.files[position], time.monotonic()
        known, due = self._checked.get(position, (self.headers[position].version, 0.0))
        if now < due:
            return
        path = described.path
        with suppress(OSError):  # the copy serves while the original is away
            version = storage.version(path)
            if version != known and fingerprint(path) != (described.size, described.crc32):
                raise ShoalError(
                    f"{path!r} changed during the job. Restore the file and run the job again."
                )
            known = version
        self._checked[position] = known, now + _REMOTE_CHECK_SECONDS * urls.is_url(path)


def _runs(values: Numbers) -> list[tuple[int, int]]:
    """The bounds of each run of equal values."""
    return list(pairwise([0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), values.size]))
