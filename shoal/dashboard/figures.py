"""Gathers what the page shows, from the job's store, its processes and its folder."""

import threading
import time
from collections import Counter
from contextlib import closing
from typing import Any

from shoal.cluster.net.access import Access
from shoal.cluster.peers import Peers
from shoal.cluster.store.interface import Entry, Snapshot, StoreError
from shoal.cluster.store.messages import encode
from shoal.cluster.view import JOB_KEY, PSERVER, TRAINER, View
from shoal.cluster.watcher import Watcher
from shoal.dashboard import answers
from shoal.errors import ShoalError
from shoal.files import Location, location
from shoal.job.status import goes_on, status
from shoal.job.stores import find_store
from shoal.monitoring.curves import Curves
from shoal.monitoring.history import STARVED, History
from shoal.monitoring.sizes import sizes
from shoal.process.logs import plain
from shoal.process.settings import Settings
from shoal.proto.history_pb2 import Moment
from shoal.proto.job_pb2 import Job, Report

_FRESH_SECONDS = 0.5  # so that many viewers cost the job no more than one
_ENDS = {"finished": Job.FINISHED, "failed": Job.FAILED}


class Figures:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._access = settings, Access(settings)
        self._lock, self._fresh_until = threading.Lock(), 0.0
        self._figures: dict[str, Any] = {}
        self._files: _Files | None = _Files("", settings.dir) if settings.dir else None

    def check(self) -> None:
        """Raises ShoalError if there is no sign of such a job."""
        try:
            view, _ = self._ask()
        except (StoreError, ShoalError) as error:
            if not self._last_noted():
                raise ShoalError(f"{str(error).rstrip('.')}.") from None
        else:
            if not view.snapshot.entries and not self._last_noted():
                raise ShoalError("The store has no such job. Check --job or --dir.")

    def read(self, subject: str) -> dict[str, Any]:
        """With the curves of this subject, or else of the first."""
        with self._lock:
            if time.monotonic() > self._fresh_until:
                self._figures = self._gather()
                self._fresh_until = time.monotonic() + _FRESH_SECONDS
            return self._figures | {"learning": self._files and self._files.learning(subject)}

    def _ask(self) -> tuple[View, dict[str, Any]]:
        """The store is found anew each time, since a job that is started again may have another."""
        with closing(Watcher(find_store(self._settings))) as watcher:
            view = watcher.refresh()
            with closing(Peers(watcher, self._access)) as peers:
                return view, status(view, peers) | sizes(view, peers)

    def _gather(self) -> dict[str, Any]:
        away = ""
        try:
            view, report = self._ask()
        except (StoreError, ShoalError) as error:
            view, report = self._recall()
            away = str(error) * goes_on(view)
        job, files = view.job, self._files
        if job.id and not (files and files.job_id == job.id):
            files = self._files = _Files(job.id, self._settings.dir or location(job.dir))
        unread = files.update(job.stage) if files else ""
        now = _now(view, report) if goes_on(view) and not away else None
        return {
            "name": plain(self._settings.job or (files.dir.name if files else "")),
            "time": time.time(),
            "health": answers.health(report, away),
            "caveat": answers.caveat(report, away, unread),
            "members": Counter(member["role"] for member in report["members"]),
            "speed": answers.speed(report),
            "room": answers.room(report),
            "timeline": files and files.history.timeline(now),
            **{name: report[name] for name in answers.PROGRESS},
        }

    def _recall(self) -> tuple[View, dict[str, Any]]:
        """What the history has of a job whose store does not answer."""
        last = self._last_noted() or Moment()
        job = Job(stage=last.stage, step=last.step, report=last.report, reason=last.reason)
        job.state = _ENDS.get(last.state, Job.WAITING)
        view = View(Snapshot(1, {JOB_KEY: Entry(encode(job), 1, 0)}))
        return view, status(view, None) | {"tables": [], "shards": []}

    def _last_noted(self) -> Moment | None:
        if self._files:
            self._files.update(0)
        return self._files.history.last if self._files else None


class _Files:
    """What has been read of one job's folder."""

    def __init__(self, job_id: str, job_dir: Location) -> None:
        self.job_id, self.dir = job_id, job_dir
        self.history, self._curves = History(job_dir), Curves(job_dir)

    def update(self, stage: int) -> str:
        """Return why the folder cannot be read, if so."""
        try:
            if not self.dir.exists():
                return f"This machine does not see the job's folder {str(self.dir)!r}."
            self.history.update()
            self._curves.update(stage)
        except (OSError, ShoalError) as error:
            return f"The job's folder cannot be read: {error}."
        return ""

    def learning(self, subject: str) -> dict[str, Any]:
        subjects = self._curves.subjects()
        subject = subject if subject in subjects else next(iter(subjects), "")
        return {
            "subjects": subjects,
            "subject": subject,
            "curves": [curve._asdict() for curve in self._curves.of(subject)],
            "stage_starts": self._curves.stage_starts()[1:],
        }


def _now(view: View, report: dict[str, Any]) -> Moment:
    """It closes the history, whose last moment may be some time ago."""
    state = STARVED if report["waiting_for"] == "data" else report["state"]
    return Moment(
        time=time.time(),
        state=state,
        reason=view.job.reason,
        term=view.job.term,
        stage=view.job.stage,
        step=report["step"] if report["state"] == "running" and not report["trouble"] else None,
        trainers=len(view.staying(TRAINER)),
        shards=len(view.staying(PSERVER)),
        report=Report(samples_per_second=report["samples_per_second"]),
    )
