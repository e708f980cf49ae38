"""The kinds of data that a trainer takes, behind one interface."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from shoal.data.catalog import Catalog
from shoal.data.dataset import Dataset, FileData, describe
from shoal.data.reader import Reader
from shoal.data.sizes import Groups
from shoal.data.stream.segments import SegmentReader
from shoal.data.stream.stream import Stream
from shoal.errors import ShoalError
from shoal.files import Location
from shoal.proto import job_pb2
from shoal.trainer.batches.loaders import LoaderSource
from shoal.trainer.batches.seeds import seed_all
from shoal.trainer.batches.task import Task


class Source(Protocol):
    described: job_pb2.Data
    max_bad_records: int

    def take_sample(self) -> bool:
        """Add to `described` what tells it from other data. False if one seed gave two samples."""

    def open(self, catalog: Catalog, job_dir: Location) -> Groups | None:
        """Return its row groups, if it is read by those."""

    def read(self, epoch: int, numbers: NDArray[np.int64]) -> Task:
        """For files this runs no user code, so another thread may do it."""

    def expect(self, batches: Iterator[tuple[Any, int]]) -> None:
        """The arguments that `decode` is likely to get next."""

    def decode(self, records: Any, seed: int) -> Any:
        """Of what `Records.pick` gives. It seeds the global generators first."""

    def close(self) -> None: ...


class FileSource:
    _reader: Reader | SegmentReader

    def __init__(self, dataset: FileData) -> None:
        self.described, self.max_bad_records = describe(dataset), dataset.max_bad_records
        self._decode = dataset.decode

    def take_sample(self) -> bool:
        return True  # the index has a checksum of each file

    def open(self, catalog: Catalog, job_dir: Location) -> Groups | None:
        self._reader = reader = Reader(self.described, catalog, job_dir)
        return reader.groups

    def read(self, epoch: int, numbers: NDArray[np.int64]) -> Task:
        return Task.even(numbers, self._reader.read(numbers), self.described.batch_size)

    def expect(self, batches: Iterator[tuple[Any, int]]) -> None:
        pass

    def decode(self, records: Any, seed: int) -> Any:
        seed_all(seed)
        return self._decode(records) if self._decode else records

    def close(self) -> None:
        pass


class StreamSource(FileSource):
    """It is opened anew for each segment."""

    def open(self, catalog: Catalog, job_dir: Location) -> Groups | None:
        self._reader = SegmentReader(self.described, catalog.segment, job_dir)
        return None


def source_of(data: object, seed: int) -> Source:
    """Of data that has an end."""
    if isinstance(data, Stream):
        raise ShoalError("A Stream has no end, so it can only be trained on. Pass a Dataset here.")
    if isinstance(data, Dataset):
        return FileSource(data)
    if isinstance(data, DataLoader):
        return LoaderSource(data, seed)
    raise ShoalError(
        f"The data must be a shoal.Dataset or a torch DataLoader, not {type(data).__name__}. "
        "Wrap a map-style dataset or a list in DataLoader(..., batch_size=...)."
    )
