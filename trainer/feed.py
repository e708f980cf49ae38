"""Turns batch ids into decoded batches: reads tasks ahead, and finds the records that are bad."""

import errno
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shoal.data.catalog import Catalog
from shoal.data.plan import BatchId, Plan
from shoal.data.records import Positions, Records
from shoal.proto import job_pb2
from shoal.proto.master_pb2 import Grant
from shoal.trainer.devices import moved
from shoal.trainer.failures import Failure, summary
from shoal.trainer.seeds import seed_all
from shoal.trainer.sources import Source

_Task = tuple[NDArray[np.int64], Records]  # its records' numbers, and the records


class Decoded(NamedTuple):
    value: Any
    records: int  # 0 if all were bad
    skips: Sequence[job_pb2.Skip]


class BadRecordError(Exception):
    """Its argument names the record, and its cause is what decoding it raised."""


def _is_the_machines(error: Exception) -> bool:
    """Such an error says nothing of the record, so it must never cause a skip."""
    passing = (errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
    if isinstance(error, MemoryError | ConnectionError | TimeoutError):
        return True
    return isinstance(error, OSError) and error.errno in passing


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
        decoded = self._get(batch)
        if self._device:
            return decoded._replace(value=moved(decoded.value, self._device))
        return decoded

    def name(self, batch: BatchId) -> str:
        return self._catalog.name(self._plan.batch_records(batch))

    def blame(self, batch: BatchId, error: BaseException, what: str = "batch") -> Failure:
        """Name the records that the user's code raised on."""
        if isinstance(error, BadRecordError) and error.__cause__:
            where, error = f"Decoding {error}", error.__cause__
            remedy = " Mend it" + (", or set max_bad_records." if self._catalog.files else ".")
        else:
            where, remedy = f"The {what} of {self.name(batch)}", ""
        return Failure(f"{where} raised {summary(error).rstrip('.')}.{remedy}", error, final=False)

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)

    def _get(self, batch: BatchId) -> Decoded:
        key = batch[:2]
        if key not in self._tasks:
            ahead = self._ahead.pop(key, None)
            self._tasks[key] = ahead.result() if ahead else self._read(*key)
        numbers, records = self._tasks[key]
        start = batch.index * self._plan.batch_size
        span = range(start, min(len(numbers), start + self._plan.batch_size))
        try:
            return Decoded(self._decode(batch, records, span), len(span), ())
        except Exception as error:
            whole = error
        return self._without_bad_records(batch, self._tasks[key], span, whole)

    def _read(self, epoch: int, task: int) -> _Task:
        numbers = self._plan.task_records(epoch, task)
        return numbers, self._source.read(numbers)

    def _decode(self, batch: BatchId, records: Records, positions: Positions) -> Any:
        seed_all(self._plan.seed(batch))
        return self._source.decode(records.pick(positions))

    def _without_bad_records(
        self, batch: BatchId, task: _Task, span: range, whole: Exception
    ) -> Decoded:
        """A record is bad if two copies of it cannot be decoded. One alone often loses a dimension."""
        (numbers, records), good, skips = task, [], []
        for at in span:
            try:
                self._decode(batch, records, [at] * min(2, self._plan.batch_size))
                good.append(at)
            except Exception as error:
                if _is_the_machines(error):
                    raise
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
        return Decoded(self._decode(batch, records, good) if good else None, len(good), skips)
