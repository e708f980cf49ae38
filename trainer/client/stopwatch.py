"""Where a trainer's time goes, for the master to add up."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shoal.job.means import add_to_sums
from shoal.lane.headers import Push, Reply
from shoal.proto import master_pb2


class Stopwatch:
    """Each lap belongs to one phase, so together they are all of the time since the first batch."""

    def __init__(self) -> None:
        self._at = time.monotonic()
        self._begun = False
        self._reset()

    def _reset(self) -> None:
        self._data = self._compute = self._network = self._shard = self._waiting = 0.0
        self._batches = self._records = self._staleness = 0
        self._metrics: dict[str, list[float]] = {}

    def computed(self) -> None:
        then, self._at = self._at, time.monotonic()
        self._compute += self._at - then

    def decoded(self) -> None:
        then, self._at = self._at, time.monotonic()
        self._data += self._at - then

    def exchanged(self, replies: Sequence[Reply]) -> None:
        """The slowest shard counts. What none of them accounts for was spent on the way."""
        then, self._at = self._at, time.monotonic()
        shard = waited = 0.0
        for reply in replies:
            if reply.seconds + reply.waited > shard + waited:
                shard, waited = reply.seconds, reply.waited
        self._shard += shard
        self._waiting += waited
        if (rest := self._at - then - shard - waited) > 0.0:
            self._network += rest

    def asked(self, *, waited: bool) -> None:
        """The master has answered, with work or without."""
        then, self._at = self._at, time.monotonic()
        if waited:
            self._waiting += (self._at - then) * self._begun
        else:
            self._network += self._at - then

    def pushed(self, push: Push, staleness: int) -> None:
        self._begun = True
        self._batches += 1
        self._records += push.records
        if staleness > 0:
            self._staleness += staleness
        if push.metrics:
            add_to_sums(self._metrics, push.metrics, push.weight or push.records, push.shares)

    @contextmanager
    def at_barrier(self) -> Iterator[None]:
        """Hooks and validation are no part of a step."""
        at, own = self._at, (self._data, self._compute, self._network, self._shard, self._waiting)
        try:
            yield
        finally:
            self._at = at
            self._data, self._compute, self._network, self._shard, self._waiting = own
            self.asked(waited=True)

    def move_into(self, report: master_pb2.NextRequest) -> None:
        timing = report.timing
        timing.batches += self._batches
        timing.records += self._records
        timing.staleness += self._staleness
        timing.data += self._data
        timing.compute += self._compute
        timing.network += self._network
        timing.shard += self._shard
        timing.waiting += self._waiting
        for name, (total, weight) in self._metrics.items():
            report.metrics[name].sum += total
            report.metrics[name].weight += weight
        self._reset()
