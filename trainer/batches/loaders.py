"""A DataLoader as a source: its dataset, collate_fn, sampler and workers."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import data as torch_data

from shoal.data.catalog import Catalog
from shoal.data.formats.registry import DATA_LOADER
from shoal.data.records import RecordList
from shoal.errors import ShoalError
from shoal.files import Location
from shoal.proto import job_pb2
from shoal.trainer.arrays import checksum
from shoal.trainer.batches.sampling import Draws
from shoal.trainer.batches.seeds import generators_restored, seed_all
from shoal.trainer.batches.task import Task
from shoal.trainer.batches.workers import Load, Workers

_SAMPLED_ITEMS = 16


class LoaderSource:
    """With no sampler of its own, the order is the plan's. With one, the plan's records are draws."""

    max_bad_records = 0

    def __init__(self, loader: torch_data.DataLoader[Any], seed: int) -> None:
        if isinstance(loader.dataset, torch_data.IterableDataset):
            raise ShoalError(
                "An IterableDataset cannot be cut into tasks or replayed. Use a map-style dataset, "
                "which may be list(dataset), or shoal.Dataset over files."
            )
        self._loader, self._seed = loader, seed
        self._draws_batches = loader.batch_sampler is not None and loader.batch_size is None
        sampler: Any = loader.batch_sampler if self._draws_batches else loader.sampler
        plain = not self._draws_batches and _has_each_once(sampler, loader.dataset)
        self._draws = None if plain else Draws(sampler, loader.dataset, seed)
        self.described = job_pb2.Data(
            format=DATA_LOADER,
            sampler=self._draws.name if self._draws else "",
            length=len(sampler),
            batch_size=loader.batch_size or 1,
            shuffle=plain and type(sampler) is torch_data.RandomSampler,
            drop_last=loader.drop_last,
        )
        if self._draws:
            self._draws.check_repeatable()
        self._fetch = partial(
            _fetch, loader.dataset, loader.collate_fn, loader.batch_sampler is not None
        )
        self._workers = Workers(loader, self._fetch) if loader.num_workers else None
        self._epoch: int | None = None

    def take_sample(self) -> bool:
        with generators_restored(torch.device("cpu")):
            first, second = self._sample(), self._sample()
        self.described.sample = first if first == second else 0
        return first == second

    def open(self, catalog: Catalog, job_dir: Location) -> None:
        pass

    def read(self, epoch: int, numbers: NDArray[np.int64]) -> Task:
        if self._workers and epoch != self._epoch and not self._loader.persistent_workers:
            self._workers.close()  # new ones see the dataset as it is now
        self._epoch, keys = epoch, numbers.tolist()
        if self._draws:
            keys = list(map(self._draws.of(epoch).__getitem__, keys))
        if not self._draws_batches:
            return Task.even(numbers, RecordList(keys, _same, {}), self.described.batch_size)
        sizes = [len(batch) for batch in keys]
        spans = [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        flat = [key for batch in keys for key in batch]
        return Task(numbers.repeat(sizes), RecordList(flat, _same, {}), spans)

    def expect(self, batches: Iterator[tuple[Any, int]]) -> None:
        if self._workers:
            self._workers.expect(Load(seed, keys) for keys, seed in batches)

    def decode(self, records: Any, seed: int) -> Any:
        return self._load(Load(seed, records))

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _load(self, load: Load) -> Any:
        return self._workers.fetch(load) if self._workers else self._fetch(load)

    def _sample(self) -> int:
        """A checksum of which items there are, and of a few of them. It is never 0."""
        keys: Any = self._draws.of(0) if self._draws else range(self.described.length)
        items = []
        for key in keys[:: max(1, -(-len(keys) // _SAMPLED_ITEMS))]:
            with suppress(Exception):  # its batch will report it
                some = list(key)[:1] if self._draws_batches else [key]
                items.append(self._load(Load(self._seed, some, collated=False)))
        return (
            _checksum([_in_memory(self._loader.dataset), keys if self._draws else [], items]) or 1
        )


def _fetch(dataset: Any, collate: Any, batched: bool, load: Load) -> Any:
    seed_all(load.seed)
    if not batched:
        items = dataset[load.keys[0]]
    elif fetch_many := getattr(dataset, "__getitems__", None):
        items = fetch_many(load.keys)
    else:
        items = [dataset[key] for key in load.keys]
    return collate(items) if load.collated else items


def _has_each_once(sampler: Any, dataset: Any) -> bool:
    stock = type(sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler)
    return (
        stock
        and len(sampler) == len(sampler.data_source) == len(dataset)
        and not getattr(sampler, "replacement", False)
    )


def _in_memory(dataset: Any) -> Any:
    """What tells a stock dataset from another, without loading its items."""
    if isinstance(dataset, torch_data.Subset):
        return dataset.indices, _in_memory(dataset.dataset)
    if isinstance(dataset, torch_data.ConcatDataset):
        return list(map(_in_memory, dataset.datasets))
    return dataset.tensors if isinstance(dataset, torch_data.TensorDataset) else ()


def _checksum(value: Any) -> int:
    """Of its numbers and text. An object of another kind counts for nothing."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | range):
        plain = all(isinstance(item, int) for item in value)
        value = list(value) if plain else [_checksum(item) for item in value]
    elif isinstance(value, torch.Tensor):
        return checksum(value.to_dense())
    elif hasattr(value, "__array_interface__"):  # an image has it too
        array = np.asarray(value)
        return _checksum(array.tolist()) if array.dtype.hasobject else zlib.crc32(array.tobytes())
    elif not isinstance(value, int | float | str | bytes):
        return 0
    return zlib.crc32(repr(value).encode())


def _same(key: Any) -> Any:
    return key
