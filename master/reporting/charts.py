"""Hands the job's points to TensorBoard's files, without ever holding training for the storage."""

from collections.abc import Sequence
from concurrent.futures import Future

from shoal.files import Location
from shoal.master.background import Background
from shoal.master.reporting.events import Events
from shoal.master.reporting.monitor import Point


class Charts:
    def __init__(self, stage_dir: Location, background: Background) -> None:
        self._events, self._background = Events(stage_dir), background
        self._waiting: list[Point] = []
        self._writing: Future[None] | None = None

    def add(self, points: Sequence[Point]) -> None:
        self._waiting += points
        if self._waiting and (not self._writing or self._writing.done()):
            self._writing = self._background.start(self._events.write, self._waiting)
            self._waiting = []

    def flush(self) -> None:
        while self._writing and (self._waiting or not self._writing.done()):
            self._background.wait(self._writing)
            self.add(())

    def restart(self, step: int) -> None:
        """The job goes on from this step."""
        self.flush()
        self._writing = self._background.start(self._events.restart, step)
