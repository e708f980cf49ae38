"""The job's TensorBoard event files."""

import time
from collections.abc import Sequence
from contextlib import suppress

from shoal.files import Location
from shoal.master.reporting.monitor import Point
from shoal.monitoring.curves import RUNS, TENSORBOARD
from shoal.monitoring.record_files import Appender
from shoal.process.logs import log
from shoal.proto.events_pb2 import Event


class Events:
    """Two of TensorBoard's runs. A job that goes on from a step may repeat its barrier, but not it."""

    def __init__(self, job_dir: Location) -> None:
        self._train, self._validation = (
            _Run(Appender(job_dir, job_dir / TENSORBOARD / name, "events.out.tfevents"))
            for name in RUNS
        )

    def restart(self, step: int) -> None:
        self._train.restart(step + 1)
        self._validation.restart(step)

    def write(self, points: Sequence[Point]) -> None:
        for run, at_barrier in ((self._train, False), (self._validation, True)):
            if own := [point for point in points if point.at_barrier == at_barrier]:
                run.write(own)


class _Run:
    """Each start has a file of its own, which first tells readers to drop what was rolled back.

    So a deposed master can add only to what its successor's file overrules.
    """

    def __init__(self, files: Appender) -> None:
        self._files = files
        self._from_step = 0
        self._warned = False

    def restart(self, step: int) -> None:
        self._files.end_file()
        self._from_step = step
        with suppress(OSError):
            if self._files.folder.exists():
                self.write([])

    def write(self, points: Sequence[Point]) -> None:
        start = Event(step=self._from_step, session_log=Event.Start(status=1))
        events = [Event(file_version="brain.Event:2"), start] * self._files.begins_file
        now = Event(wall_time=time.time()).SerializeToString()
        try:
            self._files.append(now + e.SerializeToString() for e in (*events, *map(_event, points)))
        except OSError as error:
            if not self._warned:
                log.warning("cannot write TensorBoard's events, and trains on: %s", error)
            self._warned = True
        else:
            self._from_step = points[-1].step + 1 if points else self._from_step


def _event(point: Point) -> Event:
    value = Event.Summary.Value(tag=point.name, simple_value=point.value)
    return Event(step=point.step, summary=Event.Summary(value=[value]))
