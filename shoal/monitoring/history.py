"""What a job's time went on, from the moments that its masters have noted."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.files import Location
from shoal.monitoring.record_files import Tail
from shoal.proto.history_pb2 import Moment

HISTORY = "history"
STARVED = "starved"  # a running stream that has no data
_IDLE = (STARVED, "finished", "failed")
_SLICES, _MOST_LISTED = 240, 20
_STAGE_STEPS = 2.0**40  # so that a position orders the stages too
_FLAGS = ("running", "idle", "troubled", "checkpoint")
_COLUMNS = ("time", "term", "position", *_FLAGS, "speed", "trainers", "shards")
_ROW = np.dtype([(name, np.float64) for name in _COLUMNS])

Floats = NDArray[np.float64]


class History:
    def __init__(self, job_dir: Location) -> None:
        self._tail, self._rows = Tail(job_dir / HISTORY), array("d")
        self._recoveries: list[dict[str, Any]] = []
        self.last: Moment | None = None

    def update(self) -> None:
        """Read what is new. Raises OSError."""
        for moment in map(Moment.FromString, self._tail.read()):
            self._rows.extend(_row(moment))
            self._recoveries += ({"time": moment.time, "cause": c} for c in moment.recoveries)
            self.last = moment

    def timeline(self, now: Moment | None) -> dict[str, Any] | None:
        """Up to `now`, if the job goes on. It has as many slices of time, however long that is."""
        rows = np.frombuffer(self._rows + array("d", _row(now) if now else ()), _ROW)
        times = np.maximum.accumulate(rows["time"])  # masters' clocks may differ
        if not len(times) or times[0] == times[-1]:
            return None
        edges = np.linspace(times[0], times[-1], _SLICES + 1)

        def mean(values: Floats) -> Floats:
            """In each slice, of what holds from one moment to the next."""
            integral = np.cumsum(np.append(0, values * np.diff(times)))
            return np.asarray(np.diff(np.interp(edges, times, integral)) / np.diff(edges))

        def apart(events: Sequence[float]) -> list[int]:
            """The places of the first in each slice."""
            return list(np.unique(np.searchsorted(edges, events), return_index=True)[1])

        shares = {use: mean(share) for use, share in _uses(rows).items()}
        saved, recoveries = times[rows["checkpoint"] > 0].tolist(), self._recoveries
        return {
            "span": [float(times[0]), float(times[-1])],
            "times": ((edges[:-1] + edges[1:]) / 2).tolist(),
            "shares": {use: share.round(3).tolist() for use, share in shares.items()},
            "seconds": {use: float(share @ np.diff(edges)) for use, share in shares.items()},
            "speed": mean(rows["speed"][1:] * (np.diff(rows["position"]) > 0)).round(2).tolist(),
            "trainers": mean(rows["trainers"][:-1]).round(2).tolist(),
            "shards": mean(rows["shards"][:-1]).round(2).tolist(),
            "checkpoints": [saved[at] for at in apart(saved)],
            "checkpoint_count": len(saved),
            "recoveries": [recoveries[at] for at in apart([r["time"] for r in recoveries])],
            "last_recoveries": recoveries[-_MOST_LISTED:],
            "recovery_count": len(recoveries),
        }


def _row(moment: Moment) -> tuple[float, ...]:
    held_up = moment.state == "running" and bool(moment.reason)
    return (
        moment.time,
        moment.term,
        moment.stage * _STAGE_STEPS + moment.step if moment.HasField("step") else math.nan,
        moment.state == "running",
        moment.state in _IDLE,
        bool(moment.recoveries) or held_up or moment.state in ("waiting", "recovering", "failed"),
        moment.checkpoint,
        speed if math.isfinite(speed := moment.report.samples_per_second) else 0,
        moment.trainers,
        moment.shards,
    )


def _uses(rows: NDArray[Any]) -> dict[str, Floats]:
    """How the time between each two moments divides.

    Time with no step in it was a hook's or a checkpoint's, unless there is some trouble in it.
    """
    first, second = rows[:-1], rows[1:]
    gained = second["position"] - first["position"]
    lost_member = (second["trainers"] < first["trainers"]) | (second["shards"] < first["shards"])
    troubled = (second["troubled"] > 0) | (lost_member & (second["idle"] == 0))
    standstill = np.cumsum(gained != 0)  # the same number while the step is
    stalled = np.isin(standstill, standstill[troubled & (gained == 0)])
    moved = (gained > 0) | ((gained == 0) & ~stalled)
    working = (first["running"] > 0) & (first["term"] == second["term"]) & moved
    # No work is kept beyond the lowest step that the job is at later.
    lowest = np.fmin.accumulate(second["position"][::-1])[::-1]
    kept = np.clip((lowest - first["position"] + (gained == 0)) / np.maximum(gained, 1), 0, 1)
    useful = np.where(working, kept, 0)
    idle = np.maximum(first["idle"], 1 - np.maximum.accumulate(first["running"]))  # or yet to begin
    return {
        "useful": useful,
        "redone": working - useful,
        "waiting": 1 - working - idle,
        "idle": idle,
    }
