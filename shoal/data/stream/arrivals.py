"""The files that have been found and not taken, and which of them come next. Pure.

A file is *ready* once its writer has said so, or once it has stood still for the quiet time.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

LEAST_QUIET_SECONDS = 2.0
_OVERDUE_SECONDS = 600.0
MOST_SEGMENT_FILES, MOST_SEGMENT_BYTES = 256, 1 << 30


class Found(NamedTuple):
    path: str
    version: int  # it differs whenever the content may
    size: int
    time: float  # when it was written, by the storage's clock
    finished: bool | None  # as its writer says, or None if that says nothing


@dataclass(slots=True)
class _Arrival:
    file: Found
    found_in: int  # the number of a look
    still_since: float
    changed: bool = False  # since it was found
    ready_in: int = 0
    reported: bool = False


class Arrivals:
    def __init__(self) -> None:
        self._waiting: dict[str, _Arrival] = {}
        self._passed: dict[str, int] = {}  # the version of each file that is of no use as it is
        self._looks = 0
        self.changed_at = -math.inf  # when a look last brought news
        self.settled_at: float | None = None  # when the files that are just new may be ready

    def see(self, files: Iterable[Found], now: float, poll_interval: float) -> None:
        """Take in a look's files, but for those that have been taken."""
        self._looks += 1
        before, passed, self._waiting, self._passed = self._waiting, self._passed, {}, {}
        for file in files:
            if not file.size or passed.get(file.path) == file.version:
                self._passed[file.path] = file.version
                continue
            known = before.get(file.path)
            if not known or known.file.version != file.version:
                found_in = known.found_in if known else self._looks
                known, self.changed_at = _Arrival(file, found_in, now, bool(known)), now
            known.file, self._waiting[file.path] = file, known
        self._release(now, max(poll_interval, LEAST_QUIET_SECONDS))

    def next_segment(self) -> list[Found]:
        """Those that the earliest look has found ready, by name, and as many as a segment holds."""
        ready = [arrival for arrival in self._waiting.values() if arrival.ready_in]
        first = min((arrival.ready_in for arrival in ready), default=0)
        chosen: list[Found] = []
        size = 0
        for file in sorted(arrival.file for arrival in ready if arrival.ready_in == first):
            size += file.size
            if chosen and (len(chosen) == MOST_SEGMENT_FILES or size > MOST_SEGMENT_BYTES):
                break
            chosen.append(file)
        return chosen

    def forget(self, paths: Iterable[str]) -> None:
        """They are taken, or else the next look finds them anew."""
        for path in paths:
            self._waiting.pop(path, None)

    def pass_over(self, file: Found) -> None:
        """Until it changes."""
        self.forget([file.path])
        self._passed[file.path] = file.version

    def overdue(self, now: float) -> list[str]:
        """Those that have long stood still, but lack their writer's marker. Each is given once."""
        held = (a for a in self._waiting.values() if a.file.finished is False and not a.reported)
        late = [arrival for arrival in held if now >= arrival.still_since + _OVERDUE_SECONDS]
        for arrival in late:
            arrival.reported = True
        return [arrival.file.path for arrival in late]

    @property
    def ready(self) -> int:
        return sum(arrival.ready_in > 0 for arrival in self._waiting.values())

    @property
    def unfinished(self) -> list[str]:
        return [path for path, arrival in self._waiting.items() if not arrival.ready_in]

    def _release(self, now: float, quiet: float) -> None:
        def is_ready(arrival: _Arrival) -> bool:
            finished = arrival.file.finished
            return now >= arrival.still_since + quiet if finished is None else finished

        held = [arrival for arrival in self._waiting.values() if not arrival.ready_in]
        # One that is only too new keeps its turn. One that is seen to grow holds up no other.
        new = [a for a in held if a.file.finished is None and not (a.changed or is_ready(a))]
        self.settled_at = min((arrival.still_since + quiet for arrival in new), default=None)
        first_new = min((arrival.found_in for arrival in new), default=math.inf)
        for arrival in filter(is_ready, held):
            if arrival.found_in < first_new:
                arrival.ready_in = self._looks
