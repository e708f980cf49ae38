"""A job's loss and metrics by step, read back from its TensorBoard files."""

import re
from array import array
from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.files import Location
from shoal.job.folder import stage_folder
from shoal.monitoring.record_files import Tail
from shoal.proto.events_pb2 import Event

TENSORBOARD = "tensorboard"
RUNS = ("train", "validation")
_MOST_POINTS = 400


class Curve(NamedTuple):
    name: str
    steps: list[float]  # counted on through the stages
    values: list[float]
    not_finite: int  # the points that are left out


class Curves:
    def __init__(self, job_dir: Location) -> None:
        self._dir = job_dir
        self._stages: list[list[_Run]] = []

    def update(self, stage: int) -> None:
        """Read what is new, up to this stage. Raises OSError."""
        for number in range(max(0, len(self._stages) - 1), stage + 1):
            if number == len(self._stages):
                folder = stage_folder(self._dir, number) / TENSORBOARD
                self._stages.append([_Run(folder / name) for name in RUNS])
            for run in self._stages[number]:
                run.update()

    def subjects(self) -> list[str]:
        """What there are curves of, with the loss first."""
        found = {_subject(name) for name in self._names()}
        return sorted(found, key=lambda subject: (subject != "loss", subject))

    def of(self, subject: str) -> list[Curve]:
        return [self._curve(name) for name in sorted(self._names()) if _subject(name) == subject]

    def stage_starts(self) -> list[int]:
        lengths = (max(run.last_step for run in runs) for runs in self._stages[:-1])
        return [0, *accumulate(lengths)]

    def _names(self) -> set[str]:
        return {name for runs in self._stages for run in runs for name in run.steps}

    def _curve(self, name: str) -> Curve:
        parts = [
            (np.add(run.steps[name], start), run.values[name])
            for start, runs in zip(self.stage_starts(), self._stages, strict=True)
            for run in runs
            if name in run.steps
        ]
        steps, values = (np.concatenate(column) for column in zip(*parts, strict=True))
        order = np.argsort(steps, kind="stable")
        order = order[np.isfinite(values[order])]
        return Curve(name, _thinned(steps[order]), _thinned(values[order]), len(steps) - len(order))


class _Run:
    def __init__(self, folder: Location) -> None:
        self._tail = Tail(folder)
        self.steps: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self.values: dict[str, array[float]] = defaultdict(lambda: array("d"))

    @property
    def last_step(self) -> int:
        return int(max((steps[-1] for steps in self.steps.values() if steps), default=0))

    def update(self) -> None:
        for event in map(Event.FromString, self._tail.read()):
            if event.HasField("session_log"):  # the job has gone back to this step
                for name, steps in self.steps.items():
                    kept = bisect_left(steps, event.step)
                    del steps[kept:], self.values[name][kept:]
            for value in event.summary.value:
                self.steps[value.tag].append(event.step)
                self.values[value.tag].append(value.simple_value)


def _subject(name: str) -> str:
    """train_loss and val_loss are drawn together."""
    return re.sub("^(train|val)_(?=.)", "", name)


def _thinned(points: NDArray[np.float64]) -> list[float]:
    """The means of neighbours, where there are more than a chart can show."""
    groups = np.array_split(points, min(len(points), _MOST_POINTS)) if len(points) else []
    return [float(group.mean()) for group in groups]
