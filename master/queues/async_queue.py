"""The async queue: each trainer works through tasks of its own. Pure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from shoal.data.plan import BatchId, Plan
from shoal.master.queues.base import Queue, pace
from shoal.proto import job_pb2
from shoal.proto.master_pb2 import Grant

_TASKS_EACH = 2  # the one that a trainer runs, and the one that it reads ahead


@dataclass(slots=True)
class _Task:
    """Counts of batches: done <= seen <= granted <= size."""

    size: int
    done: int = 0  # applied on every shard
    seen: int = 0  # applied on some shard
    granted: int = 0  # could be applied, if only by a trainer that was given up for dead
    holder: str | None = None


class AsyncQueue(Queue):
    def __init__(self, plan: Plan, ledgers: Sequence[job_pb2.Ledger]) -> None:
        super().__init__(plan)
        self.epoch, self._unopened = min((ledger.epoch, ledger.watermark) for ledger in ledgers)
        self._open: dict[int, _Task] = {}
        self.step = self._granted = plan.step_of(BatchId(self.epoch, self._unopened, 0))
        self._sizes: dict[str, int] = {}
        # For max_staleness: the batches that each trainer has run, and the slowest holder's.
        self._clocks: dict[str, int] = {}
        self._slowest = 0
        touched = max(max([ledger.watermark - 1, *ledger.open]) + 1 for ledger in ledgers)
        if any(ledger.epoch > self.epoch for ledger in ledgers):
            touched = plan.tasks
        while self._unopened < touched:
            self._open_next()
        self.observe(ledgers)

    def take(self, trainer: str, now: float) -> Grant | None:
        if self.held and self.level:
            return None
        own = [number for number, task in self._open.items() if task.holder in (trainer, None)]
        while len(own) < _TASKS_EACH and self._unopened < self._plan.tasks:
            own.append(self._open_next())
        if urgent := self.urgent:
            own.sort(key=lambda number: number != urgent.task)
        running = {grant.tasks[0] for grant in self._grants.values() if grant.epoch == self.epoch}
        # With nothing of its own to run, a trainer takes what another has only read ahead.
        for number in (*own, *self._open):
            task = self._open[number]
            if number not in running and (count := self._room(trainer, task)) > 0:
                break
        else:
            return None
        upcoming = [other for other in own if other != number][: _TASKS_EACH - 1]
        for held in (number, *upcoming):
            self._open[held].holder = trainer
        self._note_granted(task, stop := task.done + count)
        self._heard[trainer] = now
        self._grants[trainer] = Grant(
            epoch=self.epoch, tasks=[number], start=task.done, stop=stop, upcoming=upcoming
        )
        return self._grants[trainer]

    def report(self, trainer: str, last: Grant | None, done: int, now: float) -> None:
        given = self._grants.pop(trainer, None)
        if last is None:
            return
        if given and done > last.start:
            self._sizes[trainer] = pace(done - last.start, now - self._heard[trainer])
            if trainer in self._clocks:
                self._clocks[trainer] += done - last.start
        if last.epoch == self.epoch and last.tasks[0] in self._open:
            self._advance(last.tasks[0], done, done)
            self._turn_epoch()

    def observe(self, ledgers: Sequence[job_pb2.Ledger]) -> None:
        for number in list(self._open):
            counts = [self._applied(ledger, number) for ledger in ledgers]
            self._advance(number, min(counts), max(counts))
        self._turn_epoch()

    def suspect(self, trainer: str, staged: Collection[int]) -> BatchId | None:
        if not (grant := self._grants.get(trainer)) or grant.epoch != self.epoch:
            return None
        task = self._open.get(number := grant.tasks[0])
        return BatchId(self.epoch, number, task.done) if task and task.done < grant.stop else None

    def has_applied(self, batch: BatchId) -> bool:
        if batch.epoch == self.epoch and (task := self._open.get(batch.task)):
            return batch.index < task.done
        return (batch.epoch, batch.task) < (self.epoch, self._unopened)

    def release(self, trainer: str) -> None:
        super().release(trainer)
        self._sizes.pop(trainer, None)
        self._clocks.pop(trainer, None)
        for task in self._open.values():
            if task.holder == trainer:
                task.holder = None

    @property
    def level(self) -> bool:
        return all(task.done == task.seen for task in self._open.values())

    def _room(self, trainer: str, task: _Task) -> int:
        # Granting a batch again uses up none of the limit: that is what keeps max_steps exact.
        fresh = max(0, self._limit - self._granted)
        reach = task.seen if self.held else min(task.size, task.granted + fresh)
        return min(reach - task.done, self._sizes.get(trainer, 1), self._lead(trainer))

    def _lead(self, trainer: str) -> int:
        """How many batches the trainer may run before it is too far ahead of the slowest."""
        if self._max_staleness is None:
            return self._plan.task_batches
        # A newcomer, or a trainer that had no task for a while, starts level with the slowest.
        clock = self._clocks[trainer] = max(self._clocks.get(trainer, 0), self._slowest)
        self._slowest = min([clock, *(self._clocks.get(other, clock) for other in self._grants)])
        return self._slowest + self._max_staleness + 1 - clock

    def _applied(self, ledger: job_pb2.Ledger, number: int) -> int:
        if (ledger.epoch, ledger.watermark) > (self.epoch, number):
            return self._open[number].size
        return ledger.open.get(number, 0) if ledger.epoch == self.epoch else 0

    def _advance(self, number: int, done: int, seen: int) -> None:
        task = self._open[number]
        self.step += max(0, done - task.done)
        task.done, task.seen = max(task.done, done), max(task.seen, seen)
        self._note_granted(task, seen)
        if task.done == task.size:
            del self._open[number]

    def _note_granted(self, task: _Task, count: int) -> None:
        self._granted += max(0, count - task.granted)
        task.granted = max(task.granted, count)

    def _open_next(self) -> int:
        number, self._unopened = self._unopened, self._unopened + 1
        self._open[number] = _Task(self._plan.size(number))
        return number

    def _turn_epoch(self) -> None:
        if not self._open and self._unopened == self._plan.tasks:
            self.epoch, self._unopened = self.epoch + 1, 0
