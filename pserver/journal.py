"""What a shard keeps for the job's log and hooks: means, unwritten lines, and requests. Pure.

It is here because only a shard sees every step. It is stored with the ledger, so a trainer's death
loses none of it, and it rolls back with the weights. No update depends on it.
"""

from collections.abc import Sequence

from shoal.data.plan import Plan
from shoal.job.means import add_to_means, add_to_sums
from shoal.job.scores import Scores
from shoal.lane.headers import Exchange, Push, Reply
from shoal.proto import job_pb2


class Journal:
    def __init__(self, plan: Plan, stored: job_pb2.Ledger, now: float, first_shard: bool) -> None:
        self._plan, self._hooks, self._first_shard = plan, stored.hooks, first_shard
        self._scores = Scores(stored.scores if first_shard else job_pb2.Scores())
        self._sums = {name: [mean.sum, mean.weight] for name, mean in stored.metrics.items()}
        self._stop, self._save = stored.stop, stored.save
        self._windows = list(stored.windows)  # one for each line that no trainer has written yet
        self._epoch_seconds = stored.seconds
        self._since = now  # the last step, or the end of a barrier

    def add_step(self, pushes: Sequence[Push], step: int, records: int, now: float) -> None:
        """`step` and `records` are the job's totals, with this step."""
        epoch, before = self._plan.place(step - 1)
        if not before:
            self._sums = {}
        for push in pushes:
            self._stop |= push.stop
            self._save |= push.save
            add_to_sums(self._sums, push.metrics, push.weight or push.records, push.shares)
            for scores in push.scores if self._first_shard else ():
                self._scores.add(scores)
        if not self._hooks.log_every:
            return
        seconds, self._since = now - self._since, now
        self._epoch_seconds = seconds + (self._epoch_seconds if before else 0.0)
        if not self._is_growing():
            self._windows.append(job_pb2.Window(epoch=epoch))
        window = self._windows[-1]
        window.step, window.records = step, records
        window.steps += 1
        window.seconds += seconds
        for push in pushes:
            add_to_means(window.metrics, push.metrics, push.weight or push.records, push.shares)

    def answer(self, request: Exchange, reply: Reply) -> None:
        """Take in what a trainer asks for, and fill in this part of the reply."""
        self._stop |= request.stop
        self._save |= request.save
        reply.halt |= self._stop or self._save
        if request.logged is not None:
            self._forget(request.logged)
        if self._first_shard and self._sums:
            reply.means = {name: total / n for name, (total, n) in self._sums.items() if n}
        if self._first_shard and request.logged is not None:
            # One that is still growing could change on its way.
            reply.windows = tuple(self._windows[:-1] if self._is_growing() else self._windows)

    def seal(self, hooks: job_pb2.Hooks, now: float) -> None:
        """A newer state of the hooks has answered what trainers asked for."""
        self._since = now
        if hooks.serial > self._hooks.serial:
            self._hooks, self._stop, self._save = hooks, False, False
            self._forget(hooks.logged)

    def follow(self, plan: Plan) -> None:
        """Of the segment that is next."""
        self._plan, self._scores = plan, Scores(job_pb2.Scores())

    def message(self) -> job_pb2.Ledger:
        """Its fields of the stored ledger."""
        return job_pb2.Ledger(
            metrics={n: job_pb2.Mean(sum=s, weight=w) for n, (s, w) in self._sums.items()},
            hooks=self._hooks,
            stop=self._stop,
            save=self._save,
            windows=self._windows,
            seconds=self._epoch_seconds,
            scores=self._scores.message(),
        )

    def _forget(self, logged: int) -> None:
        if self._windows and self._windows[0].step <= logged:
            self._windows = [window for window in self._windows if window.step > logged]

    def _is_growing(self) -> bool:
        if not self._windows or not self._hooks.log_every:
            return False
        # Counted within the epoch, whose end gives 0 too.
        epoch, within = self._plan.place(self._windows[-1].step)
        return epoch >= self._plan.first_epoch and within % self._hooks.log_every > 0
