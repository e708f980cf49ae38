"""Watches a stream's paths on a thread of its own, and keeps one segment ready ahead of the job."""

import math
import threading
import time
import traceback
from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

from shoal.cluster.watcher import Watcher
from shoal.data.stream import listing
from shoal.data.stream.arrivals import Arrivals, Found
from shoal.data.stream.log import Log
from shoal.data.stream.segments import Examination
from shoal.data.stream.set_aside import SetAside, read_set_aside, write_set_aside
from shoal.errors import ShoalError
from shoal.files import Location
from shoal.master.stream.supply import Supply, keys_of
from shoal.process.logs import log
from shoal.process.waiting import wait_out
from shoal.proto.job_pb2 import Manifest, Segment, StreamReport
from shoal.proto.master_pb2 import Limits

T = TypeVar("T")

_LEAST_REST_SECONDS = 0.01
_MOST_LOOKING_SHARE = 0.25  # of the master's time, however many files there are


class _ClosedError(Exception):
    pass


class _Examined(NamedTuple):
    of: object
    segment: Segment | None
    unusable: dict[Found, str]


class Intake(AbstractContextManager[None]):
    """What it does after its term is harmless, since it only adds to the log."""

    def __init__(
        self,
        watcher: Watcher,
        supply: Supply,
        job_dir: Location,
        manifest: Manifest,
        saved_epochs: Callable[[], int],
        storage_timeout: float,
    ) -> None:
        """`saved_epochs` gives the segments that the job's checkpoint has trained in full."""
        self._watcher, self._supply, self._dir = watcher, supply, job_dir
        self._spec, self._watched = manifest.spec, list(manifest.spec.data.watched)
        self._saved_epochs, self._storage_timeout = saved_epochs, storage_timeout
        self._log, self._arrivals = Log(job_dir, manifest.stream), Arrivals()
        self._set_aside: dict[str, SetAside] = {}
        self._examined: _Examined | None = None
        self._looked_at, self._look_seconds = -math.inf, 0.0
        self._pruned = -1
        self._closed = False

    def __enter__(self) -> None:
        threading.Thread(target=self._run, name="shoal-intake", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        with self._watcher.changing():
            self._closed = True

    def _run(self) -> None:
        try:
            self._set_aside = self._wait_out(lambda: read_set_aside(self._log.folder))
            self._watcher.wait_for(lambda: self._closed or self._demand())
            while not self._closed:
                demand = self._demand()
                self._rest(demand, until=self._wait_out(self._turn))
            self._prune()
        except _ClosedError:
            pass
        except Exception as error:
            with self._watcher.changing():
                known = isinstance(error, ShoalError)
                self._supply.failure = str(error) if known else traceback.format_exc()

    def _demand(self) -> tuple[object, ...]:
        """Empty until training has said what it needs."""
        supply = self._supply
        demand = supply.needed, supply.starved_since, supply.refusals, self._saved_epochs()
        return demand if supply.limits and supply.needed else ()

    def _rest(self, demand: tuple[object, ...], until: float) -> None:
        seconds = max(_LEAST_REST_SECONDS, until - time.monotonic())
        self._watcher.wait_for(lambda: self._closed or self._demand() != demand, seconds)

    def _turn(self) -> float:
        """Do what is due, and return when more will be."""
        with self._watcher.changed:
            asked = replace(self._supply)
        limits = asked.limits
        assert limits
        self._log.catch_up(asked.needed - 1)
        if asked.idle_at is None and time.monotonic() >= self._next_look(asked, limits):
            self._look(limits)
        while self._log.last.number < asked.needed and (files := self._arrivals.next_segment()):
            self._publish(draft=asked.draft)
            if draft := self._take(files, limits, asked.refusals):
                self._publish(draft=draft)
                return self._next_look(asked, limits)
        if self._log.last.number >= asked.needed:
            self._publish(offered=self._log.read(asked.needed))
        elif self._looked_at >= self._idle_from(asked, limits):
            self._publish(idle_at=self._end_idle() if asked.idle_at is None else asked.idle_at)
        else:
            self._refuse_if_all_are_set_aside()
            self._publish()
        self._prune()
        return self._next_look(asked, limits) if asked.idle_at is None else time.monotonic() + 1

    def _next_look(self, asked: Supply, limits: Limits) -> float:
        last, settled = self._looked_at, self._arrivals.settled_at or math.inf
        interval = max(limits.poll_interval, self._look_seconds / _MOST_LOOKING_SHARE)
        times = last + interval, self._idle_from(asked, limits), settled
        return min(at for at in times if at > last) if math.isfinite(last) else last

    def _idle_from(self, asked: Supply, limits: Limits) -> float:
        """A look from then on that finds nothing ends the job."""
        arrivals, since = self._arrivals, asked.starved_since
        if since is None or arrivals.settled_at or not limits.HasField("idle_timeout"):
            return math.inf
        return max(since, arrivals.changed_at) + limits.idle_timeout

    def _look(self, limits: Limits) -> None:
        began, arrivals = time.monotonic(), self._arrivals
        new, changed = self._log.taken.sift(listing.look(self._watched, str(self._dir)))
        if changed:
            log.warning("%s changed after being taken, and is not trained again", _some(changed))
            self._log.summarize()  # so that the next run does not say so again
        if not math.isfinite(self._looked_at) and (absent := listing.missing(self._watched)):
            log.warning("the stream's folder for %s is not there", _some(absent))
        arrivals.see(new, began, limits.poll_interval)
        if overdue := arrivals.overdue(began):
            log.warning("still waits for the _SUCCESS of %s", _some(overdue))
        self._list({_as_text(file.path) for file in new}, {})
        self._looked_at, self._look_seconds = began, time.monotonic() - began

    def _take(
        self, files: list[Found], limits: Limits, refusals: Mapping[tuple[str, int], str]
    ) -> Segment | None:
        """Log the files as a segment, or else return the draft that a trainer must vet first."""
        refused = {f: why for f in files if (why := refusals.get((f.path, f.version)))}
        _, segment, unusable = self._examine([f for f in files if f not in refused], limits)
        if segment and set(keys_of(segment)) - refusals.keys():
            return segment
        mended = {file.path for file in segment.files} if segment else set()
        self._list(
            self._set_aside.keys() - mended,
            {file: why for file, why in (unusable | refused).items() if why},
        )
        if segment and not self._log.append(segment):
            return None  # what the other master has left is still to be taken
        with self._watcher.changed:
            self._supply.refusals = {}
        self._examined = None
        self._arrivals.forget(file.path for file in files)
        for file in unusable | refused:
            self._arrivals.pass_over(file)
        return None

    def _examine(self, files: list[Found], limits: Limits) -> _Examined:
        last, home = self._log.last, self._log.next_home()
        if not self._examined or self._examined.of != (files, home):
            new, _ = self._log.taken.sift(files)  # another master may have been first
            examination = Examination(self._spec, last, self._dir, home, limits.max_bad_records)
            segment = examination.segment_of(new)
            self._examined = _Examined((files, home), segment, examination.unusable)
        return self._examined

    def _list(self, stay: Container[str], set_aside: Mapping[Found, str]) -> None:
        """Of the files that were set aside before, only those that `stay` are still listed."""
        listed = {path: each for path, each in self._set_aside.items() if path in stay}
        for file, reason in set_aside.items():
            log.warning("sets a file aside, and trains on: %s", reason)
            name = _as_text(file.path)
            if name not in listed or listed[name].reason != reason:
                listed[name] = SetAside(self._log.last.number, reason)
        if listed != self._set_aside:
            write_set_aside(self._log.folder, listed)
            self._set_aside = listed

    def _refuse_if_all_are_set_aside(self) -> None:
        """At the start, that is a mistake in the script."""
        if self._set_aside and not (self._log.last.number or self._arrivals.unfinished):
            reason = next(iter(self._set_aside.values())).reason
            raise ShoalError(f"The stream can use none of its first files. {reason}")

    def _end_idle(self) -> int:
        last, unfinished = self._log.last, self._arrivals.unfinished
        self._refuse_if_all_are_set_aside()
        if absent := listing.missing(self._watched):
            raise ShoalError(f"The stream's folder for {absent[0]!r} is not there. Check the path.")
        if not last.number:
            still = f", though {_some(unfinished)} may be later" if unfinished else ""
            raise ShoalError(
                f"No file in {self._watched} is ready to be trained{still}. Check the path, or "
                "raise idle_timeout."
            )
        if unfinished:
            log.warning(
                "leaves for a later run what still grows, or lacks its _SUCCESS: %s",
                _some(unfinished),
            )
        return last.last_step

    def _publish(
        self,
        draft: Segment | None = None,
        offered: Segment | None = None,
        idle_at: int | None = None,
    ) -> None:
        reasons = [each.reason for each in self._set_aside.values()]
        report = StreamReport(
            backlog=len(self._log.taken) + self._arrivals.ready,
            unfinished=len(self._arrivals.unfinished),
            set_aside=len(reasons),
            last_set_aside=reasons[-1] if reasons else "",
        )
        with self._watcher.changing():
            supply = self._supply
            supply.offered, supply.report, supply.hold_up = offered or supply.offered, report, ""
            supply.draft = draft if draft and set(keys_of(draft)) - supply.refusals.keys() else None
            supply.idle_at = supply.idle_at if idle_at is None else idle_at

    def _prune(self) -> None:
        if (saved := self._saved_epochs()) != self._pruned:
            with suppress(OSError):  # then the next time will do
                self._log.prune(saved)
                self._pruned = saved

    def _wait_out(self, action: Callable[[], T]) -> T:
        def pause(what: str, seconds: float) -> None:
            with self._watcher.changing():
                self._supply.hold_up = what
            if self._watcher.wait_for(lambda: self._closed, seconds):
                raise _ClosedError

        return wait_out(action, self._storage_timeout, pause)


def _as_text(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()


def _some(paths: list[str]) -> str:
    more = f" and {len(paths) - 3:,} more" if paths[3:] else ""
    return ", ".join(map(repr, sorted(paths)[:3])) + more
