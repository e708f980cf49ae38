"""Reads records by their numbers in the dataset."""

import os
import zlib
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shoal.data.catalog import Catalog
from shoal.data.index import RECORDS, load_index
from shoal.data.lines import Lines
from shoal.errors import ShoalError


class Reader:
    def __init__(self, catalog: Catalog, format_: Lines, job_dir: Path) -> None:
        self._catalog, self._format = catalog, format_
        # Bounded because each mapped index holds a file descriptor.
        self._index = lru_cache(maxsize=128)(lambda name: load_index(job_dir, name))

    def read(self, records: NDArray[np.int64]) -> list[bytes]:
        """The records, in the order asked for. The files are read in their own order."""
        order = np.argsort(records)
        files, numbers = self._catalog.locate(records[order])
        found: list[bytes] = []
        for start, stop in _runs(files):
            found += self._read_file(int(files[start]), numbers[start:stop])
        return [found[at] for at in np.argsort(order).tolist()]

    def _read_file(self, position: int, numbers: NDArray[np.int64]) -> list[bytes]:
        described = self._catalog.files[position]
        index = self._index(described.index)
        spans = np.searchsorted(index[:, RECORDS], numbers, side="right") - 1
        within = (numbers - index[spans, RECORDS]).tolist()
        found: list[bytes] = []
        with open(described.path, "rb", buffering=0) as file:
            for start, stop in _runs(spans):
                at = spans[start]
                (_, begin, crc), (_, end, expected) = index[at : at + 2].tolist()
                span = os.pread(file.fileno(), end - begin, begin)
                if zlib.crc32(span, crc) != expected:
                    raise ShoalError(
                        f"{described.path!r} changed during the job, near byte {begin}. "
                        "Restore the file and run the job again."
                    )
                in_span = self._format.split(span)
                found += [in_span[number] for number in within[start:stop]]
        return found


def _runs(values: NDArray[np.int64]) -> list[tuple[int, int]]:
    """The bounds of each run of equal values."""
    return list(pairwise([0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), values.size]))
