"""Where each of a dataset's records lies."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shoal.proto import job_pb2

_MOST_NAMED = 64
# How to name records that are in no file.
_ITEMS, _DRAWS = "item{} {} of the DataLoader's dataset", "draw{} {} of the DataLoader's sampler"


class Catalog:
    def __init__(self, files: Sequence[job_pb2.DataFile], unfiled: str = _ITEMS) -> None:
        self.files, self._unfiled = files, unfiled
        self.segment = job_pb2.Segment()  # of a stream, whose files these are
        self._starts = np.cumsum([0, *(file.records for file in files)])

    @classmethod
    def of(cls, data: job_pb2.Data, files: Sequence[job_pb2.DataFile]) -> "Catalog":
        return cls(files, _DRAWS if data.sampler else _ITEMS)

    @classmethod
    def of_segment(cls, segment: job_pb2.Segment) -> "Catalog":
        catalog = cls(segment.files)
        catalog.segment = segment
        return catalog

    def locate(self, records: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each number in the dataset, its file's position and its number in that file."""
        files = np.searchsorted(self._starts, records, side="right") - 1
        return files, records - self._starts[files]

    def places(self, records: NDArray[np.int64]) -> list[tuple[str | None, int]]:
        """(file, record counted from 1), or for a DataLoader (None, index in its dataset)."""
        if not self.files:
            return [(None, record) for record in records.tolist()]
        files, numbers = self.locate(records)
        pairs = zip(files.tolist(), numbers.tolist(), strict=True)
        return [(self.files[file].path, number + 1) for file, number in pairs]

    def name(self, records: NDArray[np.int64]) -> str:
        """Some records in words: "records 1-32, 40 of 'a.txt'"."""
        runs: list[tuple[str | None, int, int]] = []
        for file, number in self.places(np.sort(records)):
            if runs and runs[-1][0] == file and runs[-1][2] == number - 1:
                runs[-1] = (file, runs[-1][1], number)
            else:
                runs.append((file, number, number))
        by_file: dict[str | None, list[str]] = {}
        for file, first, last in runs[:_MOST_NAMED]:
            by_file.setdefault(file, []).append(f"{first}-{last}" if last > first else str(first))
        plural = "s" if records.size > 1 else ""
        names = [
            f"record{plural} {', '.join(numbers)} of {file!r}"
            if file
            else self._unfiled.format(plural, ", ".join(numbers))
            for file, numbers in by_file.items()
        ]
        return "; ".join(names) + (" and more" if len(runs) > _MOST_NAMED else "")
