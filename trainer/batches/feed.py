"""Turns batch ids into decoded batches: reads tasks ahead, and finds the records that are bad."""

import errno
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray

from shoal.data.catalog import Catalog
from shoal.data.plan import BatchId, Plan
from shoal.data.records import Positions, Records
from shoal.errors import PASSING_ERRNOS
from shoal.proto import job_pb2
from shoal.proto.master_pb2 import Grant
from shoal.trainer.batches.seeds import seed_all
from shoal.trainer.batches.sources import Source
from shoal.trainer.failures import RAISED, STORAGE, Failure, summary
from shoal.trainer.model.devices import moved

_MACHINES_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


@dataclass(slots=True)
class _Task:
    numbers: NDArray[np.int64]  # of its records
    records: Records
    spans: list[range]  # each batch's positions in those
    seeds: list[int]


class Decoded(Struct):  # which is made without running Python
    id: BatchId
    value: Any
    records: int  # 0 if all were bad
    skips: tuple[job_pb2.Skip, ...]


class BadRecordError(Exception):
    """Its argument names the record, and its cause is what decoding it raised."""


class UnreadableError(Exception):
    """Its cause is what `decode` raised when the storage or a server failed it."""


def _causes(error: BaseException | None, outer: BaseException | None) -> Iterator[BaseException]:
    """Libraries wrap errors in their own. `outer` is one that the script is handling anyway."""
    seen = {id(outer)}
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__cause__ or error.__context__


def _check_is_the_records(error: Exception, outer: BaseException | None) -> None:
    """Other errors say nothing of a record, so they must never cause a skip."""
    if any(map(_is_the_storages, _causes(error, outer))):
        raise UnreadableError from error
    if any(map(_is_the_machines, _causes(error, outer))):
        raise error


def _is_the_storages(error: BaseException) -> bool:
    network = isinstance(error, ConnectionError | TimeoutError | socket.gaierror)
    return network or (isinstance(error, OSError) and error.errno in PASSING_ERRNOS)


def _is_the_machines(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
        or (isinstance(error, OSError) and error.errno in _MACHINES_ERRNOS)
        or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))
    )


class Feed:
    def __init__(self, source: Source, plan: Plan, catalog: Catalog, device: torch.device) -> None:
        self._source, self._plan, self._catalog = source, plan, catalog
        self._device = None if device.type == "cpu" else device
        self._tasks: dict[tuple[int, int], _Task] = {}
        self._ahead: dict[tuple[int, int], Future[_Task]] = {}
        self._reader = ThreadPoolExecutor(1, "shoal-read")

    def expect(self, grant: Grant) -> None:
        """Keep the grant's tasks, start reading the upcoming ones, and forget the rest."""
        now = {(grant.epoch, task) for task in grant.tasks}
        soon = [(grant.epoch, task) for task in grant.upcoming] if self._catalog.files else []
        self._tasks = {key: task for key, task in self._tasks.items() if key in now}
        self._ahead = {key: task for key, task in self._ahead.items() if key in now or key in soon}
        for key in soon:
            if key not in self._ahead:
                self._ahead[key] = self._reader.submit(self._read, *key)

    def get(self, batch: BatchId) -> Decoded:
        """Decode a batch, and leave the generators seeded for running it."""
        epoch, number, index = batch
        if not (task := self._tasks.get(key := (epoch, number))):
            ahead = self._ahead.pop(key, None)
            read = ahead and not ahead.exception()  # an error of that time may have passed
            task = self._tasks[key] = ahead.result() if ahead and read else self._read(*key)
        span, whole = task.spans[index], None
        try:
            decoded = Decoded(batch, self._decode(task, index, span), len(span), ())
        except Exception as error:
            whole = error
        if whole is not None:
            decoded = self._without_bad_records(batch, task, whole)
        if self._device:
            decoded.value = moved(decoded.value, self._device)
        return decoded

    def name(self, batch: BatchId) -> str:
        return self._catalog.name(self._plan.batch_records(batch))

    def blame(self, batch: BatchId, error: BaseException, what: str = "batch") -> Failure:
        """Name the records that the user's code raised on."""
        kind = RAISED
        if isinstance(error, UnreadableError) and error.__cause__:
            where, error, remedy = f"Decoding {self.name(batch)}", error.__cause__, ""
            kind = STORAGE
        elif isinstance(error, BadRecordError) and error.__cause__:
            where, error = f"Decoding {error}", error.__cause__
            remedy = " Mend it" + (", or set max_bad_records." if self._catalog.files else ".")
        else:
            where, remedy = f"The {what} of {self.name(batch)}", ""
        return Failure(f"{where} raised {summary(error).rstrip('.')}.{remedy}", error, kind)

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)

    def _read(self, epoch: int, task: int) -> _Task:
        numbers, size = self._plan.task_records(epoch, task), self._plan.batch_size
        spans = [range(at, min(len(numbers), at + size)) for at in range(0, len(numbers), size)]
        return _Task(numbers, self._source.read(numbers), spans, self._plan.seeds(epoch, task))

    def _decode(self, task: _Task, index: int, positions: Positions) -> Any:
        seed_all(task.seeds[index])
        return self._source.decode(task.records.pick(positions))

    def _without_bad_records(self, batch: BatchId, task: _Task, whole: Exception) -> Decoded:
        """A record is bad if two copies of it cannot be decoded. One alone often loses a dimension."""
        numbers, records, good, skips = task.numbers, task.records, [], []
        outer = sys.exception()
        _check_is_the_records(whole, outer)
        for at in task.spans[batch.index]:
            try:
                self._decode(task, batch.index, [at] * min(2, self._plan.batch_size))
                good.append(at)
            except Exception as error:
                _check_is_the_records(error, outer)
                if not self._source.max_bad_records:
                    text = f" ({shown})" if (shown := records.show(at)) else ""
                    raise BadRecordError(self._catalog.name(numbers[at : at + 1]) + text) from error
                skips.append(
                    job_pb2.Skip(
                        batch=batch.message(), record=int(numbers[at]), reason=summary(error)
                    )
                )
        if not skips:
            raise whole
        value = self._decode(task, batch.index, good) if good else None
        return Decoded(batch, value, len(good), tuple(skips))
