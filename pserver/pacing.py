"""Has async trainers take turns on a shard's link, so that some send while others receive.

Left alone they finish their pushes together, and then their pulls, and each direction is idle for
a third of the time. A strict queue would starve a link that is faster than theirs, and wait for one
that is paused. So a turn lasts at most about the gap between them if they were evenly spread.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from shoal.lane.sockets import SILENT_SECONDS

LEAST_BYTES = 1 << 20  # of a shard's share; less is over before a queue could help
PUSH, REPLY = range(2)
_GAPS, _LONGEST_SECONDS = 1.1, 5.0  # of a turn
_MOST_QUEUED_SECONDS = SILENT_SECONDS / 2  # or a queued push's connection would count as dead


class _Turn:
    def __init__(self) -> None:
        self.begun, self.over = threading.Event(), threading.Event()
        self.deadline = 0.0


class Pace:
    """One lane's."""

    def __init__(self) -> None:
        self.rate = 0.0  # its pushes a second, if it never had to wait here
        self.since: float | None = None  # its last push, put off by each wait


class Pacing:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: list[_Turn | None] = [None, None]
        self._paces: set[Pace] = set()

    @contextmanager
    def lane(self) -> Iterator[Pace]:
        pace = Pace()
        with self._lock:
            self._paces.add(pace)
        try:
            yield pace
        finally:
            with self._lock:
                self._paces.remove(pace)

    @contextmanager
    def take(self, pace: Pace, direction: int) -> Iterator[None]:
        turn, asked = _Turn(), time.monotonic()
        if direction == PUSH:
            pace.rate = 0.0 if pace.since is None else 1 / max(asked - pace.since, 1e-6)
            pace.since = asked
        with self._lock:
            before, self._last[direction] = self._last[direction], turn
            rate = sum(other.rate for other in self._paces)
        if before:
            before.begun.wait(_MOST_QUEUED_SECONDS)
            before.over.wait(before.deadline - time.monotonic())
        now = time.monotonic()
        pace.since = pace.since and pace.since + now - asked
        turn.deadline = now + (min(_GAPS / rate, _LONGEST_SECONDS) if rate else 0.0)
        turn.begun.set()
        try:
            yield
        finally:
            turn.over.set()
