"""Spaces out large pushes, so that some trainers send while others receive. Pure.

Left alone, trainers that share a link finish their pushes together and then their pulls, and each
direction is idle half the time. A strict queue would starve a link that is faster than theirs, so
the gap is always less than the one that they would have by themselves, if evenly spread.
"""

from collections.abc import Hashable
from dataclasses import dataclass

LEAST_BYTES = 1 << 20
_SLACK = 0.9


@dataclass(slots=True)
class _Lane:
    began: float  # its last push
    rate: float = 0.0  # pushes a second, if it never waited here
    seconds: float = 0.0  # that its last push took to arrive


class Turns:
    def __init__(self) -> None:
        self._lanes: dict[Hashable, _Lane] = {}
        self._last = 0.0

    def take(self, key: Hashable, now: float) -> float:
        """How long the lane should wait before it reads its push."""
        lane = self._lanes.setdefault(key, _Lane(now))
        if now > lane.began:
            lane.rate = 1 / (now - lane.began)
        lanes, gap = self._lanes.values(), 0.0
        if rate := sum(other.rate for other in lanes):
            gap = min(_SLACK / rate, *(other.seconds for other in lanes if other.seconds))
        lane.began = self._last = max(now, self._last + gap)
        return lane.began - now

    def arrived(self, key: Hashable, now: float) -> None:
        self._lanes[key].seconds = now - self._lanes[key].began

    def leave(self, key: Hashable) -> None:
        self._lanes.pop(key, None)
