"""Reads Parquet where it lies: whole row groups, but only the chosen columns."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.data import sizes
from shoal.data.formats.parquet import Parquet
from shoal.data.index import Header
from shoal.errors import as_storage_error
from shoal.proto.job_pb2 import DataFile

Numbers = NDArray[np.int64]

_THREADS = 4


class RowGroups:
    """It keeps the latest, so a dataset that fits in a task's memory is read only once."""

    def __init__(
        self, format_: Parquet, files: Sequence[DataFile], headers: Sequence[Header]
    ) -> None:
        self._format, self._files, self._headers = format_, files, headers
        self._places = [(f, n) for f, h in enumerate(headers) for n in range(len(h.notes.groups))]
        self.sizes = sizes.Groups(
            [records for header in headers for records in header.notes.groups],
            sum(header.notes.group_bytes for header in headers),
        )
        self._starts = np.cumsum([0, *self.sizes.records])
        self._kept: OrderedDict[int, Any] = OrderedDict()
        self._lock = threading.Lock()  # one task is read ahead

    def read(self, records: Numbers) -> Iterator[tuple[str, Any, Numbers]]:
        """For sorted records: each group's layout and table, and their positions in that."""
        cuts = np.searchsorted(records, self._starts)
        wanted = {group: records[a:b] for group, (a, b) in enumerate(pairwise(cuts)) if a < b}
        with self._lock:
            if missing := [group for group in wanted if group not in self._kept]:
                self._make_room(wanted.keys() - missing, len(missing))
                with ThreadPoolExecutor(_THREADS) as pool:
                    self._kept.update(zip(missing, pool.map(self._fetch, missing), strict=True))
            tables = [self._kept[group] for group in wanted]
        for (group, numbers), table in zip(wanted.items(), tables, strict=True):
            layout = self._headers[self._places[group][0]].notes.layout
            yield layout, table, numbers - self._starts[group]

    def _make_room(self, needed: set[int], coming: int) -> None:
        spare = [group for group in self._kept if group not in needed]
        for group in spare[: max(0, len(self._kept) + coming - self.sizes.fitting())]:
            del self._kept[group]

    def _fetch(self, group: int) -> Any:
        position, number = self._places[group]
        path, header = self._files[position].path, self._headers[position]
        with as_storage_error(repr(path)):
            return self._format.read_group(path, number, header.version, header.crc32)
