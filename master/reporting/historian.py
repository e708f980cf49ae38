"""Notes the course of a job in its folder. It only looks on, from a thread of its own."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from shoal.cluster.membership import Membership
from shoal.cluster.view import ENDS, PSERVER, TRAINER, View
from shoal.files import Location
from shoal.job.status import state_of
from shoal.monitoring.history import HISTORY, STARVED
from shoal.monitoring.record_files import Appender
from shoal.proto.history_pb2 import Moment
from shoal.proto.job_pb2 import Job
from shoal.proto.master_pb2 import StatusReply

_LOOK_SECONDS, _WRITE_SECONDS, _CLOSE_SECONDS = 0.5, 2.0, 5.0
# While nothing happens but steps, moments grow further apart with the age of the term.
_SPACING, _LEAST_APART_SECONDS, _MOST_APART_SECONDS = 1 / 200, 1.0, 30.0
_MOST_UNWRITTEN = 10_000


class Historian:
    def __init__(
        self, membership: Membership, status: Callable[[], StatusReply | None], job_dir: Location
    ) -> None:
        self._membership, self._status, self._dir = membership, status, job_dir
        self._files, self._sieve = Appender(job_dir, job_dir / HISTORY, "moments"), Sieve()
        self._job: Job | None = None  # at the last look
        self._news, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="shoal-history", daemon=True)

    def start(self) -> None:
        self._membership.on_view = lambda view: self._news.set()
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._news.set()
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        unwritten: list[Moment] = []
        due, last = 0.0, False
        while not last:
            self._news.wait(_LOOK_SECONDS)
            self._news.clear()
            last, view = self._closed, self._membership.view
            unwritten += self._look(view)
            if unwritten and (last or view.job.state in ENDS or time.monotonic() > due):
                with suppress(OSError):  # the job itself says so, if its storage is away
                    self._files.append(moment.SerializeToString() for moment in unwritten)
                    unwritten.clear()
                del unwritten[:-_MOST_UNWRITTEN]
                due = time.monotonic() + _WRITE_SECONDS

    def _look(self, view: View) -> list[Moment]:
        job, before = view.job, self._job or view.job
        self._job = job if self._membership.first_look else None
        if not (view.master and view.master.id == self._membership.id):
            self._files.end_file()  # another's will follow it
            return []
        if job.dir != str(self._dir) or not (self._sieve.has_begun or job != before):
            return []
        moment = _moment(view, self._status() or StatusReply())
        moment.checkpoint = job.checkpoint_time != before.checkpoint_time and bool(job.step)
        moment.recoveries.extend(r.cause for r in job.recoveries if r not in before.recoveries)
        return self._sieve.sift(moment)


def _moment(view: View, live: StatusReply) -> Moment:
    job, state, known = view.job, state_of(view), live.HasField("step")
    moment = Moment(
        time=time.time(),
        state=STARVED if state == "running" and live.report.stream.waits else state,
        reason=job.reason,
        term=job.term,
        stage=job.stage,
        trainers=len(view.staying(TRAINER)),
        shards=len(view.staying(PSERVER)),
        report=live.report if known else job.report,
    )
    moment.report.ClearField("metrics")
    if job.state == Job.FINISHED or known:
        moment.step = job.step if job.state == Job.FINISHED else live.step
    return moment


class Sieve:
    """Chooses the moments that are worth keeping. Pure."""

    def __init__(self) -> None:
        self._kept: Moment | None = None
        self._moved: Moment | None = None  # the last one to show a new step, unless it was kept
        self._began = 0.0

    @property
    def has_begun(self) -> bool:
        return self._kept is not None

    def sift(self, moment: Moment) -> list[Moment]:
        kept, moved = self._kept, self._moved
        self._began = self._began or moment.time
        if not kept or moment.checkpoint or moment.recoveries or _shape(moment) != _shape(kept):
            # With the last step before it, so that a stall shows from its start.
            self._kept, self._moved = moment, None
            return [moved, moment] if moved else [moment]
        if moment.step == (moved or kept).step:
            return []
        apart = max(_LEAST_APART_SECONDS, _SPACING * (moment.time - self._began))
        due = moment.time >= kept.time + min(apart, _MOST_APART_SECONDS)
        self._kept, self._moved = (moment, None) if due else (kept, moment)
        return [moment] * due


def _shape(moment: Moment) -> tuple[object, ...]:
    known = bool(moment.reason), moment.HasField("step")
    return moment.state, moment.term, moment.stage, moment.trainers, moment.shards, known
