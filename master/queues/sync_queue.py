"""The sync queue: a wave's tasks are dealt over the trainers, a few steps at a time. Pure."""

from collections.abc import Collection, Sequence

from shoal.data.plan import BatchId, Plan
from shoal.master.queues.base import Queue, pace
from shoal.proto import job_pb2
from shoal.proto.master_pb2 import Grant


class SyncQueue(Queue):
    """`step` counts the steps that some shard has applied, which the others then can too."""

    def __init__(self, plan: Plan, ledgers: Sequence[job_pb2.Ledger]) -> None:
        super().__init__(plan)
        self._deal: dict[str, list[int]] = {}  # each trainer's tasks
        self._first = self._end = 0  # the deal's steps
        self._dealt_at = 0.0
        self._size = 1
        self.observe(ledgers)

    def take(self, trainer: str, now: float) -> Grant | None:
        self._heard[trainer] = now
        if not self._deal and not self.held and self.step < self._limit:
            self._new_deal(now)
        if trainer not in self._deal:
            return None
        epoch, _, index = self._plan.batches_of(self.step)[0]
        tasks = self._deal[trainer]
        following = [task + self._plan.width for task in tasks]
        self._grants[trainer] = Grant(
            epoch=epoch,
            tasks=tasks,
            start=index,
            stop=index + self._end - self.step,
            upcoming=[task for task in following if task < self._plan.tasks],
        )
        return self._grants[trainer]

    def report(self, trainer: str, last: Grant | None, done: int, now: float) -> None:
        self._grants.pop(trainer, None)
        self._heard[trainer] = now
        if last is not None and last.epoch >= self._plan.first_epoch:
            step = self._plan.step_of(BatchId(last.epoch, last.tasks[0], done))
            if self._deal and step >= self._end:
                self._size = pace(self._end - self._first, now - self._dealt_at)
            self._advance(step)

    def observe(self, ledgers: Sequence[job_pb2.Ledger]) -> None:
        self._advance(max(ledger.steps for ledger in ledgers))

    def suspect(self, trainer: str, staged: Collection[int]) -> BatchId | None:
        if not (grant := self._grants.get(trainer)):
            return None
        for batch in self._plan.batches_of(self.step):
            granted = batch.epoch == grant.epoch and batch.index < grant.stop
            if granted and batch.task in grant.tasks and batch.task not in staged:
                return batch
        return None

    def has_applied(self, batch: BatchId) -> bool:
        return batch.epoch < self._plan.first_epoch or self._plan.step_of(batch) < self.step

    def halt(self) -> None:
        super().halt()
        self._deal = {}

    def release(self, trainer: str) -> None:
        super().release(trainer)
        if trainer in self._deal:
            self._deal = {}

    @property
    def level(self) -> bool:
        return True

    @property
    def busy(self) -> set[str]:
        return super().busy | self._deal.keys()

    def _advance(self, step: int) -> None:
        self.step = max(self.step, step)
        if self.step >= self._end:
            self._deal = {}

    def _new_deal(self, now: float) -> None:
        batches = self._plan.batches_of(self.step)
        tasks = [batch.task for batch in batches]
        left_in_wave = self._plan.size(tasks[0]) - batches[0].index
        self._first, self._dealt_at = self.step, now
        self._end = min(self.step + min(self._size, left_in_wave), self._limit)
        trainers = list(self._heard)[: len(tasks)]  # oldest first; the rest stand by
        self._deal = {trainer: tasks[at :: len(trainers)] for at, trainer in enumerate(trainers)}
        self._heard.update(dict.fromkeys(trainers, now))
