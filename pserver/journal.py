"""The lines of the job's log that no trainer has written yet. Pure.

They are made here because only a shard sees every step. A trainer's death then loses none, and they
roll back with the ledger.
"""

from collections.abc import Sequence

from shoal.job.means import add_to_means
from shoal.lane.headers import Push
from shoal.proto import job_pb2


class Windows:
    def __init__(self, epoch_steps: int, state: job_pb2.Ledger) -> None:
        self._epoch_steps = epoch_steps
        self.every = state.hooks.log_every
        self.unlogged = list(state.windows)
        self.epoch_seconds = state.seconds
        self.since: float | None = None  # the last step, or the end of a barrier

    def add_step(self, pushes: Sequence[Push], step: int, records: int, now: float) -> None:
        """`step` and `records` are the job's totals, with this step."""
        seconds, self.since = now - (now if self.since is None else self.since), now
        epoch, before = divmod(step - 1, self._epoch_steps)
        self.epoch_seconds = seconds + (self.epoch_seconds if before else 0.0)
        if not self.unlogged or self._is_whole(self.unlogged[-1]):
            self.unlogged.append(job_pb2.Window(epoch=epoch))
        window = self.unlogged[-1]
        window.step, window.records = step, records
        window.steps += 1
        window.seconds += seconds
        for push in pushes:
            add_to_means(window.metrics, push.metrics, push.records)

    def forget(self, logged: int) -> None:
        if self.unlogged and self.unlogged[0].step <= logged:
            self.unlogged = [window for window in self.unlogged if window.step > logged]

    def whole(self) -> tuple[job_pb2.Window, ...]:
        """The one that is still growing is left out, so these will not change."""
        growing = self.unlogged and not self._is_whole(self.unlogged[-1])
        return tuple(self.unlogged[:-1] if growing else self.unlogged)

    def _is_whole(self, window: job_pb2.Window) -> bool:
        # Counted within the epoch, whose end gives 0 too.
        return not self.every or window.step % self._epoch_steps % self.every == 0
