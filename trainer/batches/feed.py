"""Turns batch ids into decoded batches: reads tasks ahead, and finds the records that are bad."""

import errno
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from msgspec import Struct

from shoal.data.catalog import Catalog
from shoal.data.index import index_files
from shoal.data.plan import BatchId, Plan
from shoal.data.records import Positions
from shoal.data.sizes import make_plan
from shoal.errors import PASSING_ERRNOS
from shoal.files import Location
from shoal.proto import job_pb2
from shoal.proto.master_pb2 import Grant
from shoal.trainer.batches.sources import Source
from shoal.trainer.batches.task import Task
from shoal.trainer.failures import RAISED, STORAGE, Failure, summary
from shoal.trainer.model.devices import moved

_MACHINES_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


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
    if any(map(is_the_machines, _causes(error, outer))):
        raise error


def _is_the_storages(error: BaseException) -> bool:
    network = isinstance(error, ConnectionError | TimeoutError | socket.gaierror)
    return network or (isinstance(error, OSError) and error.errno in PASSING_ERRNOS)


def is_the_machines(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
        or (isinstance(error, OSError) and error.errno in _MACHINES_ERRNOS)
        or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))
    )


class Feed:
    """Its batches are the plan's local ones."""

    def __init__(self, source: Source, plan: Plan, catalog: Catalog, device: torch.device) -> None:
        self._source, self.plan, self.catalog = source, plan, catalog
        self._device = None if device.type == "cpu" else device
        self._tasks: dict[tuple[int, int], Task] = {}
        self._ahead: dict[tuple[int, int], Future[Task]] = {}
        self._reader = ThreadPoolExecutor(1, "shoal-read")

    @classmethod
    def outside_job(
        cls,
        source: Source,
        seed: int,
        device: torch.device,
        folder: Location,
        *,
        read_before: bool = False,
    ) -> "Feed":
        """With a plan of its own, and its index in `folder`."""
        spec = job_pb2.Spec(data=source.described, seed=seed)
        files = index_files(spec, folder, read_before=read_before)
        groups = source.open(catalog := Catalog.of(spec.data, files), folder)
        return cls(source, Plan(spec, make_plan(spec, files, groups)), catalog, device)

    def expect(self, grant: Grant) -> None:
        """Keep the grant's tasks, start reading the upcoming ones, and forget the rest."""
        now = {(grant.epoch, task) for task in grant.tasks}
        soon = [(grant.epoch, task) for task in grant.upcoming] if self.catalog.files else []
        self._tasks = {key: task for key, task in self._tasks.items() if key in now}
        self._ahead = {key: task for key, task in self._ahead.items() if key in now or key in soon}
        for key in soon:
            if key not in self._ahead:
                self._ahead[key] = self._reader.submit(self._read, *key)
        self._source.expect(self._in_order(grant))

    def get(self, batch: BatchId) -> Decoded:
        """Decode a batch, and leave the generators seeded for running it."""
        epoch, number, index = batch
        task = self._tasks.get((epoch, number)) or self._take(epoch, number)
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

    def skip(self, batch: BatchId, reason: str) -> job_pb2.Skip:
        """Of a whole batch that has been decoded. Only a trainer knows what a sampler has drawn."""
        task, drawn = self._tasks[batch.epoch, batch.task], self._source.described.sampler
        keys = task.records.pick(task.spans[batch.index]) if drawn else []
        items = keys if all(isinstance(key, int) for key in keys) else []
        return job_pb2.Skip(batch=batch.message(), reason=reason, items=items)

    def name(self, batch: BatchId) -> str:
        return self.catalog.name(self.plan.batch_records(batch, local=True))

    def blame(self, batch: BatchId, error: BaseException, what: str = "batch") -> Failure:
        """Name the records that the user's code raised on."""
        kind = RAISED
        if isinstance(error, UnreadableError) and error.__cause__:
            where, error, remedy = f"Decoding {self.name(batch)}", error.__cause__, ""
            kind = STORAGE
        elif isinstance(error, BadRecordError) and error.__cause__:
            where, error = f"Decoding {error}", error.__cause__
            remedy = " Mend it" + (", or set max_bad_records." if self.catalog.files else ".")
        else:
            where, remedy = f"The {what} of {self.name(batch)}", ""
        return Failure(f"{where} raised {summary(error).rstrip('.')}.{remedy}", error, kind)

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)
        self._source.close()

    def _in_order(self, grant: Grant) -> Iterator[tuple[Any, int]]:
        each = self.plan.local_steps
        for numbers, start in ((grant.tasks, grant.start), (grant.upcoming, 0)):
            tasks = [
                self._tasks.get((grant.epoch, n)) or self._take(grant.epoch, n) for n in numbers
            ]
            for first in range(start * each, self.plan.task_batches * each, each):
                for task in tasks:
                    for index in range(first, min(first + each, len(task.spans))):
                        yield task.records.pick(task.spans[index]), task.seeds[index]

    def _take(self, epoch: int, number: int) -> Task:
        ahead = self._ahead.pop((epoch, number), None)
        read = ahead and not ahead.exception()  # an error of that time may have passed
        task = self._tasks[epoch, number] = (
            ahead.result() if ahead and read else self._read(epoch, number)
        )
        return task

    def _read(self, epoch: int, number: int) -> Task:
        task = self._source.read(epoch, self.plan.task_records(epoch, number))
        task.seeds = self.plan.seeds(epoch, number)
        return task

    def _decode(self, task: Task, index: int, positions: Positions) -> Any:
        return self._source.decode(task.records.pick(positions), task.seeds[index])

    def _without_bad_records(self, batch: BatchId, task: Task, whole: Exception) -> Decoded:
        """A record is bad if two copies of it cannot be decoded. One alone often loses a dimension."""
        numbers, records, good, skips = task.numbers, task.records, [], []
        outer = sys.exception()
        _check_is_the_records(whole, outer)
        for at in task.spans[batch.index]:
            try:
                self._decode(task, batch.index, [at] * min(2, self.plan.local_size))
                good.append(at)
            except Exception as error:
                _check_is_the_records(error, outer)
                if not (self._source.max_bad_records or self.catalog.segment.number):
                    text = f" ({shown})" if (shown := records.show(at)) else ""
                    raise BadRecordError(self.catalog.name(numbers[at : at + 1]) + text) from error
                skips.append(
                    job_pb2.Skip(
                        batch=batch.message(), record=int(numbers[at]), reason=summary(error)
                    )
                )
        if not skips:
            raise whole
        value = self._decode(task, batch.index, good) if good else None
        return Decoded(batch, value, len(good), tuple(skips))
