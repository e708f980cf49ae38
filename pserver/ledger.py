"""The record of which batches a shard has applied. Pure."""

from collections.abc import Sequence

from shoal.data.plan import Plan
from shoal.job.agenda import MOST_SKIPPED_STEPS
from shoal.lane.headers import Push
from shoal.proto import job_pb2


class Ledger:
    """A task's batches are applied in order, and epochs too, so counts say all there is."""

    def __init__(self, plan: Plan, stored: job_pb2.Ledger) -> None:
        self._plan = plan
        self._epoch, self._watermark, self._open = stored.epoch, stored.watermark, dict(stored.open)
        self._first_size = plan.size(stored.watermark)  # of the task at the watermark
        self.steps, self.records = stored.steps, stored.records
        self._skips, self._skipped_in_a_row = list(stored.skips), stored.skipped_in_a_row
        self.diverged = False  # since it was loaded, so that a mended job may go on
        self.broken = ""  # why the last step was applied only in part

    def has(self, push: Push) -> bool:
        if push.epoch != self._epoch:
            return push.epoch < self._epoch
        return push.task < self._watermark or push.index < self._open.get(push.task, 0)

    def is_next(self, push: Push) -> bool:
        task = push.task
        return (
            push.epoch == self._epoch
            and self._watermark <= task
            and push.index == self._open.get(task, 0) < self._plan.size(task)
        )

    def add_step(self, pushes: Sequence[Push]) -> None:
        """Record one step: one batch in async mode, several in sync mode. Each must be next."""
        before = self.records
        for push in pushes:
            self._open[push.task] = push.index + 1
            self.records += push.records
            self._skips += push.skips
        self.steps += 1
        self._skipped_in_a_row = 0 if self.records > before else self._skipped_in_a_row + 1
        self.diverged |= self._skipped_in_a_row >= MOST_SKIPPED_STEPS
        while self._open.get(self._watermark) == self._first_size:
            del self._open[self._watermark]
            self._watermark += 1
            if self._watermark == self._plan.tasks:
                self._epoch, self._watermark = self._epoch + 1, 0
            self._first_size = self._plan.size(self._watermark)

    def follow(self, plan: Plan) -> None:
        """Of the segment that is next."""
        self._plan, self._first_size = plan, plan.size(0)

    def message(self) -> job_pb2.Ledger:
        return job_pb2.Ledger(
            epoch=self._epoch,
            watermark=self._watermark,
            open=self._open,
            steps=self.steps,
            records=self.records,
            skips=self._skips,
            skipped_in_a_row=self._skipped_in_a_row,
            diverged=self.diverged,
            broken=self.broken,
        )
