"""The two kinds of data that a trainer takes, behind one interface."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch.utils import data as torch_data

from shoal.data.catalog import Catalog
from shoal.data.dataset import Dataset, describe
from shoal.data.formats.registry import DATA_LOADER
from shoal.data.reader import Reader
from shoal.data.records import RecordList, Records
from shoal.errors import ShoalError
from shoal.process.logs import log
from shoal.proto import job_pb2


class Source(Protocol):
    described: job_pb2.Data
    max_bad_records: int

    def open(self, catalog: Catalog, job_dir: Path) -> None: ...

    def read(self, records: NDArray[np.int64]) -> Records:
        """Fetch a task's records. This runs no user code, so another thread may do it."""

    def decode(self, records: Any) -> Any:
        """Of what `Records.pick` gives."""


class FileSource:
    def __init__(self, dataset: Dataset) -> None:
        self.described, self.max_bad_records = describe(dataset), dataset.max_bad_records
        self._decode = dataset.decode

    def open(self, catalog: Catalog, job_dir: Path) -> None:
        self._reader = Reader(self.described, catalog, job_dir)

    def read(self, records: NDArray[np.int64]) -> Records:
        return self._reader.read(records)

    def decode(self, records: Any) -> Any:
        return self._decode(records) if self._decode else records


class LoaderSource:
    """Takes a DataLoader's dataset, batch size and collate_fn. The order is the plan's."""

    max_bad_records = 0

    def __init__(self, loader: torch_data.DataLoader[Any]) -> None:
        self._loader = loader
        if isinstance(loader.dataset, torch_data.IterableDataset):
            raise ShoalError(
                "An IterableDataset cannot be cut into tasks or replayed. Use a map-style dataset, "
                "or shoal.Dataset over files."
            )
        if loader.batch_sampler is not None and loader.batch_size is None:
            raise ShoalError("Shoal cannot honour a DataLoader's batch_sampler. Pass batch_size.")
        length = len(loader.dataset)  # type: ignore[arg-type]
        self.described = job_pb2.Data(
            format=DATA_LOADER,
            length=length,
            batch_size=loader.batch_size or 1,
            shuffle=_shuffles(loader.sampler, length),
            drop_last=loader.drop_last,
        )
        if loader.worker_init_fn and loader.num_workers:
            raise ShoalError(
                "Shoal cannot honour a DataLoader's worker_init_fn, since each trainer loads its own "
                "batches and seeds them itself. Remove it."
            )
        if loader.num_workers:
            log.warning("num_workers is not used: each trainer loads its own batches")

    def open(self, catalog: Catalog, job_dir: Path) -> None:
        pass

    def read(self, records: NDArray[np.int64]) -> Records:
        return RecordList(records.tolist(), int, {})

    def decode(self, records: Sequence[Any]) -> Any:
        dataset, collate = self._loader.dataset, self._loader.collate_fn
        if self._loader.batch_size is None:
            return collate(dataset[records[0]])
        if fetch_many := getattr(dataset, "__getitems__", None):
            return collate(fetch_many(records))
        return collate([dataset[index] for index in records])


def _shuffles(sampler: Any, length: int) -> bool:
    kind = type(sampler)
    plain = kind in (torch_data.SequentialSampler, torch_data.RandomSampler)
    if not plain or len(sampler) != length or getattr(sampler, "replacement", False):
        raise ShoalError(
            f"Shoal cannot honour the DataLoader's sampler, a {kind.__name__}: each epoch has every "
            "record once. Use shuffle=True or shuffle=False, and a Subset to leave records out."
        )
    return kind is torch_data.RandomSampler


def source_of(data: object) -> Source:
    if isinstance(data, Dataset):
        return FileSource(data)
    if isinstance(data, torch_data.DataLoader):
        return LoaderSource(data)
    raise ShoalError(
        f"The data must be a shoal.Dataset or a torch DataLoader, not {type(data).__name__}. "
        "Wrap a map-style dataset or a list in DataLoader(..., batch_size=...)."
    )
