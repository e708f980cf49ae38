"""Watches a stream's paths on a thread of its own, and keeps one segment ready ahead of the job."""

import math
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import TypeVar

from shoal.cluster.watcher import Watcher
from shoal.data.stream import listing
from shoal.data.stream.arrivals import Arrivals, Found
from shoal.data.stream.log import Log
from shoal.data.stream.segments import Examination
from shoal.data.stream.set_aside import SetAside, read_set_aside, write_set_aside
from shoal.errors import ShoalError
from shoal.files import Location
from shoal.master.stream.supply import Supply
from shoal.process.logs import log
from shoal.process.waiting import wait_out
from shoal.proto.job_pb2 import Manifest, Segment, StreamReport
from shoal.proto.master_pb2 import Limits

T = TypeVar("T")

_LEAST_REST_SECONDS = 0.01


class _ClosedError(Exception):
    pass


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
        self._looked_at = -math.inf
        self._pruned = self._announced = -1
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
        known = supply.limits and supply.needed
        return (supply.needed, supply.starved_since, self._saved_epochs()) if known else ()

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
            self._publish()
            self._take(files, limits)
        if self._log.last.number >= asked.needed:
            self._publish(offered=self._log.read(asked.needed))
        elif self._looked_at >= self._idle_from(asked, limits):
            self._publish(idle_at=self._end_idle() if asked.idle_at is None else asked.idle_at)
        else:
            self._refuse_if_all_are_set_aside()
            self._publish()
            self._announce(asked)
        self._prune()
        return self._next_look(asked, limits) if asked.idle_at is None else time.monotonic() + 1

    def _next_look(self, asked: Supply, limits: Limits) -> float:
        last, settled = self._looked_at, self._arrivals.settled_at or math.inf
        times = last + limits.poll_interval, self._idle_from(asked, limits), settled
        return min(at for at in times if at > last) if math.isfinite(last) else last

    def _idle_from(self, asked: Supply, limits: Limits) -> float:
        """A look from then on that finds nothing ends the job."""
        arrivals, since = self._arrivals, asked.starved_since
        if since is None or arrivals.settled_at or not limits.HasField("idle_timeout"):
            return math.inf
        return max(since, arrivals.changed_at) + limits.idle_timeout

    def _look(self, limits: Limits) -> None:
        began = time.monotonic()
        new, changed = self._log.taken.sift(listing.look(self._watched, str(self._dir)))
        self._arrivals.see(new, began, limits.poll_interval)
        self._looked_at = began
        if changed:
            log.warning(
                "%s changed after being taken, and will not be trained again", _some(changed)
            )

    def _take(self, files: list[Found], limits: Limits) -> None:
        stream_log, listed = self._log, dict(self._set_aside)
        new, _ = stream_log.taken.sift(files)  # another master may have been first
        examination = Examination(
            self._spec, stream_log.last, self._dir, stream_log.next_home(), limits.max_bad_records
        )
        segment = examination.segment_of(new)
        for mended in segment.files if segment else ():
            listed.pop(mended.path, None)
        unusable = {file: reason for file, reason in examination.unusable.items() if reason}
        for file, reason in unusable.items():
            name = file.path.encode(errors="backslashreplace").decode()
            if name not in listed or listed[name].reason != reason:
                listed[name] = SetAside(stream_log.last.number, reason)
        if listed != self._set_aside:
            write_set_aside(stream_log.folder, listed)
            self._set_aside = listed
        if segment:
            stream_log.append(segment)
        if segment and stream_log.last != segment:
            return  # what that master has left is still to be taken
        self._arrivals.forget(file.path for file in files)
        for file in examination.unusable:
            self._arrivals.pass_over(file)
        for reason in unusable.values():
            log.warning("sets a file aside, and trains on: %s", reason)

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
            log.info("leaves what is still being written for a later run: %s", _some(unfinished))
        return last.last_step

    def _announce(self, asked: Supply) -> None:
        waits = asked.starved_since is not None and not self._arrivals.settled_at
        if waits and self._announced != asked.needed:
            self._announced = asked.needed
            log.info("waiting for data in %s", ", ".join(map(repr, self._watched)))

    def _publish(self, offered: Segment | None = None, idle_at: int | None = None) -> None:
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


def _some(paths: list[str]) -> str:
    more = f" and {len(paths) - 3:,} more" if paths[3:] else ""
    return ", ".join(map(repr, sorted(paths)[:3])) + more
