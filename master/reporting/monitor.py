"""What trainers' reports say of a job's speed and loss. Pure: time is an argument."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shoal.job.timing import PHASES
from shoal.proto.job_pb2 import Hooks, Mean, Report, Timing

_FIELDS = ("batches", "records", "staleness", *PHASES)
_FADE_SECONDS = 10.0
_FADED = 0.001  # batches
# A point is due after this long, or after this share of the job.
_POINT_SECONDS, _POINTS = 5.0, 1000


class Point(NamedTuple):
    step: int
    name: str
    value: float
    at_barrier: bool = False  # from validation or a job hook


@dataclass(slots=True)
class _Trainer:
    sums: list[float]  # of _FIELDS
    overdue: float  # when its silence begins to lower its rate
    lane: str


class Monitor:
    def __init__(self) -> None:
        self._trainers: dict[str, _Trainer] = {}
        self._gone: set[str] = set()
        self.restart(0, 0.0)

    def restart(self, step: int, now: float) -> None:
        """The job goes on from this step."""
        self._first = step
        self._sums: dict[str, list[float]] = {}
        self._newest: dict[str, Point] = {}
        self._point_step, self._point_time = step, now

    def hear(
        self, trainer: str, timing: Timing, metrics: Mapping[str, Mean], now: float, lane: str = ""
    ) -> None:
        values = [getattr(timing, field) for field in _FIELDS]
        if not (0 < sum(values) < math.inf and min(values) >= 0):
            return
        seconds, known = sum(values[3:]), self._trainers.get(trainer)
        if known:
            kept = math.exp(-seconds / _FADE_SECONDS)
            values = [old * kept + new for old, new in zip(known.sums, values, strict=True)]
        self._trainers[trainer] = _Trainer(values, now + 2 * seconds + 1, lane)
        if self._gone:
            self._gone.discard(trainer)
            self._drop_gone()
        for name, mean in metrics.items():
            sums = self._sums.setdefault(name, [0.0, 0.0])
            sums[0] += mean.sum
            sums[1] += mean.weight

    def forget(self, trainer: str) -> None:
        """The last one stays until another reports, so that a job which it has left has figures."""
        self._gone.add(trainer)
        self._drop_gone()

    def _drop_gone(self) -> None:
        if self._trainers.keys() - self._gone:
            while self._gone:
                self._trainers.pop(self._gone.pop(), None)

    def take_points(
        self, step: int, total: int, hooks: Hooks, now: float, *, standing: bool
    ) -> list[Point]:
        """Those that are due, in order. A job that is `standing` at a barrier gets one at once."""
        points = [
            Point(at, name, hooks.metrics[name], True) for name, at in hooks.metric_steps.items()
        ]
        due = now >= self._point_time + _POINT_SECONDS or step >= self._point_step + total / _POINTS
        if step > self._point_step and (due or standing):
            sums, self._sums = self._sums, {}
            points += [Point(step, name, sum_ / n) for name, (sum_, n) in sums.items() if n]
            self._point_step, self._point_time = step, now
        new = []
        for point in sorted(points):
            if point.name not in self._newest or point.step > self._newest[point.name].step:
                self._newest[point.name] = point
                new += [point] * (point.step >= self._first)
        return new

    def report(self, now: float, steps_a_batch: float) -> Report:
        report = _report(list(self._trainers.values()), now, steps_a_batch)
        report.metrics.update({name: point.value for name, point in self._newest.items()})
        return report

    def trainers(self, now: float) -> dict[str, Report]:
        reports = {id: _report([trainer], now, 0) for id, trainer in self._trainers.items()}
        for id, report in reports.items():
            report.lane = self._trainers[id].lane
        return reports


def _report(trainers: list[_Trainer], now: float, steps_a_batch: float) -> Report:
    report = Report()
    totals = [sum(column) for column in zip(*(trainer.sums for trainer in trainers), strict=True)]
    if totals and totals[0] > _FADED:
        report.timing.CopyFrom(Timing(**dict(zip(_FIELDS, totals, strict=True))))
    for trainer in trainers:
        if seconds := sum(trainer.sums[3:]) + max(0.0, now - trainer.overdue):
            report.steps_per_second += trainer.sums[0] * steps_a_batch / seconds
            report.samples_per_second += trainer.sums[1] / seconds
    return report
