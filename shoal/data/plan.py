"""Which records make up each batch, and which batches each task and step. Pure.

An epoch is an order of records, cut into batches. Tasks run `width` at a time (one in async mode,
`batches_per_step` in sync mode) and are called a wave. A wave's batches are dealt to its tasks in
turn, so that a sync step is `width` consecutive batches. Where row groups are shuffled, each task
instead has one stretch of the order, so that few tasks need each group.

With local steps, what the plan and the ledgers call a batch is a *round*. It is cut into *local*
batches, which are those that the script gets. Otherwise the two are the same.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.data.permutation import derive, permute, scramble
from shoal.proto import job_pb2

_RUNS, _TASK, _BATCH = range(3)  # what a derived seed is for
_WHOLE_PERMUTATION = 1 << 16


class BatchId(NamedTuple):
    epoch: int
    task: int
    index: int  # type: ignore[assignment]

    @classmethod
    def of(cls, message: job_pb2.Batch) -> "BatchId":
        return cls(message.epoch, message.task, message.index)

    def message(self) -> job_pb2.Batch:
        return job_pb2.Batch(epoch=self.epoch, task=self.task, index=self.index)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Plan:
    def __init__(self, spec: job_pb2.Spec, sizes: job_pb2.Plan) -> None:
        self.sync = spec.batches_per_step > 0
        self.width = max(1, spec.batches_per_step)
        self.local_steps, self.local_size = max(1, spec.local_steps), spec.data.batch_size
        self.batch_size = self.local_steps * self.local_size
        self.task_batches = sizes.task_batches
        self._records, self._run = sizes.records, sizes.run_records
        self._groups = np.array(sizes.groups, np.int64)
        self._shuffle, self._seed = spec.data.shuffle, spec.seed
        self.first_epoch, self.first_step = sizes.first_epoch, sizes.first_step

        dropped = sizes.records % self.local_size if spec.data.drop_last else 0
        self.epoch_records = sizes.records - dropped
        self.batches = ceil_div(self.epoch_records, self.batch_size)
        self.epoch_steps = ceil_div(self.batches, self.width)
        waves, rest = divmod(self.batches, self.width * self.task_batches)
        self._whole_tasks = waves * self.width
        self.tasks = self._whole_tasks + min(rest, self.width)

    def size(self, task: int) -> int:
        """The number of batches in a task."""
        if task < self._whole_tasks:
            return self.task_batches
        left = ceil_div(self.batches - self._first(task), self.width)
        return max(0, min(self.task_batches, left))

    def step_of(self, batch: BatchId) -> int:
        """The number of steps before this batch's, when steps run in order."""
        wave = batch.task // self.width
        return self.start_of(batch.epoch) + wave * self.task_batches + batch.index

    def start_of(self, epoch: int) -> int:
        """The number of steps before an epoch. A segment's plan knows nothing of earlier ones."""
        return self.first_step + (epoch - self.first_epoch) * self.epoch_steps

    def place(self, step: int) -> tuple[int, int]:
        """The epoch that goes on after so many steps, and how many of them are its own."""
        epochs, within = divmod(step - self.first_step, self.epoch_steps)
        return self.first_epoch + epochs, within

    def batches_of(self, step: int) -> list[BatchId]:
        """The batches of a sync step, in task order."""
        epoch, within = self.place(step)
        wave, index = divmod(within, self.task_batches)
        count = min(self.width, self.batches - within * self.width)
        return [BatchId(epoch, wave * self.width + column, index) for column in range(count)]

    def number(self, batch: BatchId) -> int:
        """The batch's place in its epoch, from 0."""
        return self._first(batch.task) + self.width * batch.index

    def local_batches(self, batch: BatchId) -> list[BatchId]:
        left = ceil_div(self.epoch_records - self.number(batch) * self.batch_size, self.local_size)
        first, count = batch.index * self.local_steps, min(self.local_steps, left)
        return [batch._replace(index=index) for index in range(first, first + count)]

    def round_of(self, local: BatchId) -> BatchId:
        return local._replace(index=local.index // self.local_steps)

    def local_number(self, local: BatchId) -> int:
        index, within = divmod(local.index, self.local_steps)
        return (self._first(local.task) + self.width * index) * self.local_steps + within

    def seeds(self, epoch: int, task: int) -> list[int]:
        """For the random numbers of each of a task's local batches."""
        indices = np.arange(self.size(task) * self.local_steps, dtype=np.uint64)
        seeds: list[int] = scramble(indices, derive(self._seed, _BATCH, epoch, task)).tolist()
        return seeds

    def task_records(self, epoch: int, task: int) -> NDArray[np.int64]:
        """The numbers in the dataset of a task's records, batch after batch."""
        numbers = self._first(task) + self.width * np.arange(self.size(task))
        positions = (numbers[:, None] * self.batch_size + np.arange(self.batch_size)).ravel()
        positions = positions[positions < self.epoch_records]
        if not self._shuffle:
            return positions
        key = derive(self._seed, _RUNS, epoch)
        if self._groups.size:
            records = self._stretch_of_groups(self._records_before(task), positions.size, key)
        else:
            records = self._permute_runs(positions, key)
        keys = scramble(records.astype(np.uint64), derive(self._seed, _TASK, epoch))
        return records[np.argsort(keys)]

    def batch_records(self, batch: BatchId, *, local: bool = False) -> NDArray[np.int64]:
        size = self.local_size if local else self.batch_size
        return self.task_records(batch.epoch, batch.task)[batch.index * size :][:size]

    def _first(self, task: int) -> int:
        wave, column = divmod(task, self.width)
        return wave * self.width * self.task_batches + column

    def _records_before(self, task: int) -> int:
        """In the epoch's earlier tasks."""
        first = task - task % self.width
        batches = first * self.task_batches + sum(map(self.size, range(first, task)))
        wave, last = divmod(self.batches - 1, self.width * self.task_batches)
        short = self.batches * self.batch_size - self.epoch_records
        return batches * self.batch_size - short * (wave * self.width + last % self.width < task)

    def _stretch_of_groups(self, start: int, count: int, key: int) -> NDArray[np.int64]:
        """Of an epoch's order, in which the row groups are permuted, and each within itself."""
        firsts = self._groups.cumsum() - self._groups
        order = _whole_permutation(self._groups.size, key)
        ends, pieces = self._groups[order].cumsum(), [np.empty(0, np.int64)]
        first, last = np.searchsorted(ends, [start, start + count - 1], "right")
        for at in range(first, last + 1):
            group, size = int(order[at]), int(self._groups[order[at]])
            offset = start - (ends[at] - size)
            own = np.arange(max(0, offset), min(size, offset + count))
            # The task shuffles all that it has, so only who gets which is decided here.
            chosen = own if own.size == size else permute(own, size, derive(key, group))
            pieces.append(firsts[group] + chosen)
        return np.concatenate(pieces)

    def _permute_runs(self, positions: NDArray[np.int64], key: int) -> NDArray[np.int64]:
        # Turning the order by a random amount moves the cuts between runs each epoch, and with
        # them the short last run, which is not permuted and which drop_last would always drop.
        runs = self._records // self._run
        run, within = np.divmod(positions, self._run)
        whole = run < runs
        if runs <= _WHOLE_PERMUTATION:
            run[whole] = _whole_permutation(runs, key)[run[whole]]
        else:
            run[whole] = permute(run[whole], runs, key)
        records: NDArray[np.int64] = run * self._run + within + key % self._records
        return records % self._records


def current_plan(spec: job_pb2.Spec, sizes: job_pb2.Plan, hooks: job_pb2.Hooks) -> Plan:
    """The job's own or, in a stream, that of its segment."""
    return Plan(spec, hooks.segment.plan if hooks.segment.number else sizes)


@lru_cache(maxsize=2)
def _whole_permutation(size: int, key: int) -> NDArray[np.int64]:
    """Small datasets have small tasks, for which one sort an epoch is cheaper than `permute`."""
    return np.argsort(scramble(np.arange(size, dtype=np.uint64), key))
