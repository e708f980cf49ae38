"""Where a trainer's time goes, for the master to add up."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shoal.cluster.means import add_to_sums
from shoal.proto import master_pb2, pserver_pb2


class Stopwatch:
    """Each lap belongs to one phase, so together they are all of the time since the first batch."""

    data: float
    compute: float
    network: float
    shard: float
    waiting: float

    def __init__(self) -> None:
        self._at = time.monotonic()
        self._begun = False
        self._reset()

    def lap(self) -> float:
        then, self._at = self._at, time.monotonic()
        return self._at - then

    def exchanged(self, replies: Sequence[pserver_pb2.Reply]) -> None:
        """The slowest shard counts. What none of them accounts for was spent on the way."""
        shard = waited = 0.0
        for reply in replies:
            if (own := reply.seconds) + (idle := reply.waited) > shard + waited:
                shard, waited = own, idle
        self.shard += shard
        self.waiting += waited
        self.network += max(0.0, self.lap() - shard - waited)

    def asked(self, *, waited: bool) -> None:
        """The master has answered, with work or without."""
        if waited:
            self.waiting += self.lap() * self._begun
        else:
            self.network += self.lap()

    def pushed(self, push: pserver_pb2.Push, staleness: int) -> None:
        records, self._begun = push.records, True
        self._batches += 1
        self._records += records
        self._staleness += staleness
        add_to_sums(self._metrics, push.metrics, records)

    @contextmanager
    def at_barrier(self) -> Iterator[None]:
        """Hooks and validation are no part of a step."""
        before = self._at, self.data, self.compute, self.network, self.shard, self.waiting
        try:
            yield
        finally:
            self._at, self.data, self.compute, self.network, self.shard, self.waiting = before
            self.asked(waited=True)

    def move_into(self, report: master_pb2.NextRequest) -> None:
        timing = report.timing
        timing.batches += self._batches
        timing.records += self._records
        timing.staleness += self._staleness
        timing.data += self.data
        timing.compute += self.compute
        timing.network += self.network
        timing.shard += self.shard
        timing.waiting += self.waiting
        for name, (total, weight) in self._metrics.items():
            report.metrics[name].sum += total
            report.metrics[name].weight += weight
        self._reset()

    def _reset(self) -> None:
        self.data = self.compute = self.network = self.shard = self.waiting = 0.0
        self._batches = self._records = self._staleness = 0
        self._metrics: dict[str, list[float]] = {}
