"""The record of which batches a shard has applied. Pure."""

from collections.abc import Sequence

from shoal.data.plan import Plan
from shoal.job.means import add_to_sums
from shoal.lane.headers import Push
from shoal.proto import job_pb2
from shoal.pserver.journal import Windows


class Ledger:
    """A task's batches are applied in order, and epochs too, so counts say all there is."""

    def __init__(self, plan: Plan, state: job_pb2.Ledger) -> None:
        self._plan = plan
        self._epoch, self._watermark, self._open = state.epoch, state.watermark, dict(state.open)
        self._first_size = plan.size(state.watermark)  # of the task at the watermark
        self.steps, self._records = state.steps, state.records
        self._skips = list(state.skips)
        self.sums = {name: [mean.sum, mean.weight] for name, mean in state.metrics.items()}
        self.stop, self.save = state.stop, state.save
        self._hooks = state.hooks
        self.windows = Windows(plan.epoch_steps, state)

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

    def add_step(self, pushes: Sequence[Push], now: float) -> None:
        """Record one step: one batch in async mode, several in sync mode. Each must be next."""
        if not self._open and not self._watermark:
            self.sums = {}
        for push in pushes:
            self._open[push.task] = push.index + 1
            self._records += push.records
            if push.stop or push.save or push.skips:
                self.stop |= push.stop
                self.save |= push.save
                self._skips += push.skips
            if push.metrics:
                add_to_sums(self.sums, push.metrics, push.records)
        self.steps += 1
        if self.windows.every:
            self.windows.add_step(pushes, self.steps, self._records, now)
        while self._open.get(self._watermark) == self._first_size:
            del self._open[self._watermark]
            self._watermark += 1
            if self._watermark == self._plan.tasks:
                self._epoch, self._watermark = self._epoch + 1, 0
            self._first_size = self._plan.size(self._watermark)

    def take_hooks(self, hooks: job_pb2.Hooks) -> None:
        """A newer state has answered what trainers asked for."""
        if hooks.serial > self._hooks.serial:
            self._hooks, self.stop, self.save = hooks, False, False
            self.windows.every = hooks.log_every
            self.windows.forget(hooks.logged)

    def means(self) -> dict[str, float]:
        return {name: total / weight for name, (total, weight) in self.sums.items() if weight}

    def state(self) -> job_pb2.Ledger:
        return job_pb2.Ledger(
            epoch=self._epoch,
            watermark=self._watermark,
            open=self._open,
            steps=self.steps,
            records=self._records,
            skips=self._skips,
            metrics={n: job_pb2.Mean(sum=s, weight=w) for n, (s, w) in self.sums.items()},
            hooks=self._hooks,
            stop=self.stop,
            save=self.save,
            windows=self.windows.unlogged,
            seconds=self.windows.epoch_seconds,
        )
