"""A dataset that one process indexes and reads from start to end, outside any job."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from shoal.data.catalog import Catalog
from shoal.data.index import index_files
from shoal.data.reader import Reader
from shoal.data.records import Positions, Records
from shoal.errors import ShoalError
from shoal.proto import job_pb2

_READ_RECORDS, _READ_BYTES = 1 << 14, 64 << 20


class LocalDataset:
    def __init__(self, data: job_pb2.Data, scratch: Path, *, checked: bool = True) -> None:
        """To have every record `checked`, even large Parquet is copied."""
        self.format, like = data.format, [job_pb2.DataFile(in_place=False)] * checked
        self._catalog = Catalog(files := index_files(job_pb2.Spec(data=data), scratch, like=like))
        self.reader = Reader(data, self._catalog, scratch)
        self.records = sum(file.records for file in files)
        size = 1 + sum(file.size for file in files)
        self._step = max(1, min(_READ_RECORDS, _READ_BYTES * self.records // size))

    def read(self, start: int, stop: int) -> Iterator[tuple[Records, Positions]]:
        """Some records at a time, with the positions of those that are not known to be bad."""
        for first in range(start, stop, self._step):
            numbers = np.arange(first, min(stop, first + self._step))
            records = self.reader.read(numbers)
            everything = range(len(numbers))
            good = [at for at in everything if at not in records.bad] if records.bad else everything
            if good:
                yield records, good

    def batches(self, size: int, stop: int) -> Iterator[tuple[Any, str]]:
        """What `decode` gets for each batch of the first records, and the name of its first."""
        step = size * max(1, self._step // size)
        for first in range(0, stop, step):
            records = self.reader.read(numbers := np.arange(first, min(stop, first + step)))
            for start in range(0, len(numbers), size):
                span = range(start, min(len(numbers), start + size))
                if good := [at for at in span if at not in records.bad] if records.bad else span:
                    yield records.pick(good), self._catalog.name(numbers[[span[0]]])

    def report(self, most_shown: int, most_bad: int) -> dict[str, Any]:
        files, columns = self._catalog.files, self.reader.columns
        facts: dict[str, dict[Any, None]] = {}
        for header in self.reader.headers:
            for name, value in header.notes.facts.items():
                facts.setdefault(name, {})[value] = None
        types = {field.name: str(field.type) for field in columns.schema} if columns else None
        bad = islice(self.reader.bad_records(), most_bad)
        return {
            "format": self.format,
            "files": len(files),
            "bytes": sum(file.size for file in files),
            "records": self.records,
            "bad_records": self.reader.bad_count,
            **{name: list(values) for name, values in facts.items()},
            "columns": types,
            "first_bad": [f"{path!r}, {reason}" for path, reason in bad],
            "first": list(self._first(min(most_shown, self.records))),
        }

    def _first(self, count: int) -> Iterator[Any]:
        for records, good in self.read(0, count):
            try:
                yield from records.rows(good)
            except (ValueError, OverflowError) as error:
                raise ShoalError(f"Cannot show the first {count} records: {error}") from None
