"""The job's TensorBoard event files."""

import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from shoal.data.formats.tfrecord import write_tfrecord
from shoal.files import Location, appending, names_if_any
from shoal.master.reporting.monitor import Point
from shoal.process.logs import log
from shoal.proto.events_pb2 import Event
from shoal.urls import Url

_RUNS = ("train", "validation")
_NAME = "events.out.tfevents.{:010d}.shoal"  # TensorBoard reads them in order of name
_MOST_REWRITTEN_BYTES = 1 << 18


class Events:
    """Two of TensorBoard's runs. A job that goes on from a step may repeat its barrier, but not it."""

    def __init__(self, job_dir: Location) -> None:
        self._train, self._validation = (_Run(job_dir / "tensorboard" / name) for name in _RUNS)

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

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._path: Location | None = None
        self._from_step = 0
        self._warned = False

    def restart(self, step: int) -> None:
        self._path, self._from_step = None, step
        with suppress(OSError):
            if self._folder.exists():
                self.write([])

    def write(self, points: Sequence[Point]) -> None:
        try:
            if not self._path:
                self._path = self._new_path()
                start = Event(step=self._from_step, session_log=Event.Start(status=1))
                self._append(self._path, [Event(file_version="brain.Event:2"), start])
            size = self._append(self._path, map(_event, points))
            if size > _MOST_REWRITTEN_BYTES and isinstance(self._path, Url):
                self._path = None
        except OSError as error:
            self._path = None  # nobody could read past half a record
            if not self._warned:
                log.warning("cannot write TensorBoard's events, and trains on: %s", error)
            self._warned = True
        else:
            self._from_step = points[-1].step + 1 if points else self._from_step

    def _new_path(self) -> Location:
        for folder in (self._folder.parent, self._folder):  # but not a job's folder that is away
            folder.mkdir(exist_ok=True)
        found = (re.search(r"\.([0-9]+)\.shoal$", name) for name in names_if_any(self._folder))
        return self._folder / _NAME.format(max((int(f[1]) for f in found if f), default=0) + 1)

    @staticmethod
    def _append(path: Location, events: Iterable[Event]) -> int:
        now = Event(wall_time=time.time()).SerializeToString()
        with appending(path) as file:
            write_tfrecord(file, (now + event.SerializeToString() for event in events))
            return file.tell()


def _event(point: Point) -> Event:
    value = Event.Summary.Value(tag=point.name, simple_value=point.value)
    return Event(step=point.step, summary=Event.Summary(value=[value]))
