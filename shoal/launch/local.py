"""Runs a job's roles on this host, and restarts those that die."""

import hashlib
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Self

from shoal.cluster.net import addresses
from shoal.cluster.net.access import Access, new_token
from shoal.cluster.peers import Peers
from shoal.cluster.store.interface import StoreError
from shoal.cluster.store.messages import encode
from shoal.cluster.view import (
    ENDS,
    JOB_KEY,
    MASTER,
    PREDICTED_KEY,
    PSERVER,
    SCALE_KEY,
    STOP_KEY,
    TRAINER,
)
from shoal.cluster.watcher import Watcher
from shoal.errors import ShoalError
from shoal.job.claims import claim_folder
from shoal.job.folder import new_folder, prepare_folder, prepare_local_side
from shoal.job.run import Run, cut_short
from shoal.job.status import ask_master
from shoal.job.stopping import StopRequest
from shoal.job.stores import noted_store, open_store
from shoal.launch.children import Child, Spawner, describe_exit, end
from shoal.process import forks
from shoal.process.exits import FAILED, LEFT, REFUSED
from shoal.process.logs import log
from shoal.process.settings import Settings
from shoal.proto.job_pb2 import Job
from shoal.urls import Url

# More than a batch's tries, so that a batch that kills its trainer is named first.
_MOST_DEATHS = 6
_TICK_SECONDS = 0.25
_TRAINER_GRACE_SECONDS = 5.0
_STRAGGLER_SECONDS = 30.0


class Launcher:
    """Without a script it starts no trainers: the calling process is the one."""

    def __init__(self, settings: Settings, script: Sequence[str] | None) -> None:
        for name in ("listen", "advertise"):
            if (address := getattr(settings, name)) and addresses.split(address)[1]:
                raise ShoalError(
                    f"A master and its shards cannot share a port. Give --{name} only a host."
                )
        folder = self._dir = settings.dir or new_folder()
        digest = hashlib.sha256(os.fsencode(str(folder))).hexdigest()[:8]
        self.settings = replace(settings, dir=folder, job=settings.job or f"{folder.name}-{digest}")
        self.failure = ""
        self._script = script
        self._children: list[Child] = []
        self._cleanup = ExitStack()
        self._closing = False
        self._script_status = 0
        self._dead: set[int] = set()
        self._saw_end: set[int] = set()
        self._first_step = self._best_step = 0, 0  # with the fit that each is of
        self._predicted = 0  # that key's revision
        self._ended_at: float | None = None

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            prepare_folder(self._dir)
            cleanup.enter_context(
                claim_folder(
                    here := prepare_local_side(self._dir), "launcher", secrets.token_hex(4)
                )
            )
            if not (self.settings.token or self.settings.insecure):
                token = cleanup.enter_context(new_token(here))
                self.settings = replace(self.settings, token=token)
            access = Access(self.settings)
            self._watcher = Watcher(open_store(self.settings))
            cleanup.callback(self._watcher.close)
            self._run, self._peers = Run(self._watcher), Peers(self._watcher, access)
            cleanup.callback(self._peers.close)
            self._stop = StopRequest(self._watcher, self.settings.lease_ttl)
            self._watcher.start()
            self._spawner = Spawner(self.settings, self._script or (), self._watcher.wake)
            cleanup.callback(self._spawner.close)
            cleanup.enter_context(forks.in_children(self._spawner.close))
            while not self._clear_last_run():
                self._watcher.pause()
            cleanup.callback(self._end_children)
            trainers = self.settings.trainers if self._script else 0
            roles = [TRAINER] * trainers + [MASTER] + [PSERVER] * self.settings.shards
            self._children = [Child(role, rank) for rank, role in enumerate(roles)]
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._watcher.changed:
            self._closing = True
        self._cleanup.close()

    @property
    def offers(self) -> int:
        """The descriptor of the file in which trainers offer optimizers to the shards."""
        return self._spawner.offers.fileno()

    def supervise(self) -> int:
        """Keep the roles filled until the job is over, and return the status to exit with."""
        watcher = self._watcher
        while not self._closing and not self.failure:
            if exited := self._exited():
                with suppress(StoreError):
                    watcher.refresh()  # they may have seen the job's end before we did
            if any(child.deaths for child in self._children) or _has_refused(exited):
                self._note_progress()
            with watcher.changed:
                if not self._closing:
                    for child in exited:
                        self._on_exit(child)
                    self._resize()
                    self._start_due()
            with suppress(StoreError):
                self._revoke(self._dead.__contains__)
                if self._script and (status := self._outcome()) is not None:
                    return status
            with watcher.changed:
                watcher.changed.wait(_TICK_SECONDS)
        return self._script_status or FAILED

    def _clear_last_run(self) -> bool:
        """Spare the job the wait for its killed processes' leases, and forget its requests."""
        try:
            view = self._watcher.refresh()
            self._revoke(lambda pid: not _alive(pid))
            self._first_step = view.job.fit, view.job.step
            ours = view.job.dir == str(self._dir)
            stale = [SCALE_KEY, STOP_KEY] if ours else []
            # The folder has moved with the store in it, or a bucket has changed without its store.
            changed = isinstance(self._dir, Url) and noted_store(self._dir).get("id") != view.job.id
            if view.job.dir and not self.settings.etcd and (changed or not ours):
                stale = [SCALE_KEY, STOP_KEY, JOB_KEY]
            for key in filter(view.revision, [*stale, PREDICTED_KEY]):
                self._watcher.store.write(key, None)
        except StoreError:
            return False
        return True

    def _revoke(self, dead: Callable[[int], bool]) -> None:
        view = self._watcher.view
        for member in view.members.values():
            if member.host == socket.gethostname() and dead(member.pid):
                self._watcher.store.revoke(view.lease(member))

    def _resize(self) -> None:
        view = self._watcher.view
        if self._run.ended:
            return
        wanted = view.scale.pservers if view.scale else self.settings.shards
        shards = [c for c in self._children if c.role == PSERVER and not c.dismissed]
        self._children += [Child(PSERVER) for _ in range(wanted - len(shards))]
        if len(shards) > wanted == len(view.job.shards) and view.serves(view.job.generation):
            in_use = {shard.pid for shard in view.job.shards}
            spare = [c for c in shards if not c.process or c.process.pid not in in_use]
            for child in spare[: len(shards) - wanted]:
                self._dismiss(child)

    def _start_due(self) -> None:
        watcher, now = self._watcher, time.monotonic()
        job = watcher.view.job
        # A trainer that is started after the end runs the rest of the script, if the job is done.
        for child in [c for c in self._children if not c.process]:
            unwanted = child.role != TRAINER or cut_short(job) or self._is_spare(child)
            idle = child.idle and self._run.awaited and not watcher.view.staying(TRAINER)
            if child.dismissed or (self._run.ended and unwanted):
                self._children.remove(child)
            elif now >= child.start_at and not idle:
                try:
                    child.process = self._spawner.start(child)
                    self._dead.discard(child.process.pid)
                    self._ended_at = None
                except OSError as error:
                    self.failure = f"Cannot start a {child.role}: {error}."

    def _on_exit(self, child: Child) -> None:
        assert child.process
        pid, code = child.process.pid, child.process.returncode
        self._dead.add(pid)
        child.process, what = None, f"the {child.role} with pid {pid} {describe_exit(code)}"
        killed = code < 0 or code == LEFT
        ended = self._watcher.view.job.state in ENDS
        if child.dismissed:
            return
        begun = child.replaced or self._best_step > self._first_step
        if code == REFUSED and not self._run.ended and not begun:
            self._script_status, self.failure = code, f"{what}; its message is above"
        elif child.role == TRAINER and not killed and (code == 0 or ended):
            child.dismissed = True
            if not code:
                self._saw_end.add(pid)
            elif pid in self._saw_end or not self._is_spare(child):
                self._script_status = self._script_status or code
        elif child.role != TRAINER and not killed and self._run.awaited:
            child.idle = True
        elif child.deaths + 1 >= _MOST_DEATHS and not self._has_stand_in(child):
            self.failure = (
                f"The {child.role} is in a crash loop: it died {_MOST_DEATHS} times with no progress "
                f"between. Last, {what}. Look for the cause in its messages, or in a lack of memory."
            )
        else:
            pause = child.schedule_restart(time.monotonic(), faulty=not killed and code != 0)
            if killed or (code != 0 and not ended):
                log.warning("%s; starting another%s", what, f" in {pause:.0f} s" * (pause >= 1))

    def _is_spare(self, child: Child) -> bool:
        """Whether it keeps failing, while another trainer runs the rest of the script."""
        return bool(child.faults and self._saw_end)

    def _has_stand_in(self, child: Child) -> bool:
        """Whether the job can go on without it. A long hook or step shows no progress."""
        others = (c for c in self._children if c.role == child.role == TRAINER and c is not child)
        return any(other.process and not other.deaths for other in others)

    def _outcome(self) -> int | None:
        watcher, now = self._watcher, time.monotonic()
        trainers = [child for child in self._children if child.role == TRAINER]
        if self._run.ended:
            self._ended_at = self._ended_at or now
            self._dismiss_stragglers(trainers, now - self._ended_at)
        if trainers:
            return None
        job = watcher.refresh().job
        if job.state == Job.FAILED:
            log.error("the job failed: %s", job.reason)
            return FAILED
        if job.state == Job.FINISHED:
            return self._script_status
        if not job.checkpoint and watcher.view.revision(PREDICTED_KEY):
            return self._script_status
        if not job.checkpoint:
            self.failure = "The script ended without calling fit() or batches() on a shoal.Trainer."
        else:  # every trainer has left its loop by `break`
            self._stop.keep()
        return None

    def _dismiss_stragglers(self, trainers: list[Child], since_end: float) -> None:
        """A script that has seen its job finish may go on for long. One that is stuck may not."""
        view = self._watcher.view
        failed = view.job.state == Job.FAILED
        self._saw_end |= {
            m.pid for m in view.members.values() if m.leaving or m.fits > view.job.fit
        }
        for child in trainers:
            if not (process := child.process) or (process.pid in self._saw_end and not failed):
                continue
            overdue = since_end - (1.0 if failed else _STRAGGLER_SECONDS)
            if overdue > _TRAINER_GRACE_SECONDS:
                process.kill()
            elif overdue > 0 and not child.dismissed:
                if not failed:
                    log.warning("the job is over; ending the trainer with pid %d", process.pid)
                self._dismiss(child)

    def _dismiss(self, child: Child) -> None:
        child.dismissed = True
        if child.process:
            child.process.terminate()

    def _note_progress(self) -> None:
        view = self._watcher.view
        step = view.job.fit, ask_master(view, self._peers)[0].step
        predicted = view.revision(PREDICTED_KEY)
        if step > self._best_step or predicted > self._predicted:
            self._best_step, self._predicted = max(step, self._best_step), predicted
            for child in self._children:
                child.deaths = 0

    def _end_children(self) -> None:
        """Trainers go first, so that the master and shards can take a last checkpoint."""
        trainers = [child for child in self._children if child.role == TRAINER]
        servers = [child for child in self._children if child.role != TRAINER]
        try:
            end(trainers, _TRAINER_GRACE_SECONDS)
            with suppress(StoreError):
                self._revoke(self._is_dead_child)
        except BaseException:
            end(servers, 0)
            raise
        end(servers, self.settings.grace_period + 1)
        with suppress(StoreError):
            self._stop.withdraw()
            view = self._watcher.refresh()
            self._revoke(self._is_dead_child)
            if view.between_fits and view.job.dir == str(self._dir):
                self._run.end_script(view.job, stopped=True)
            job = Job()
            job.CopyFrom(view.job)
            if self.failure and job.dir == str(self._dir) and job.state not in ENDS:
                job.state, job.reason = Job.FAILED, self.failure
                expect = {JOB_KEY: view.revision(JOB_KEY)}
                self._watcher.store.write(JOB_KEY, encode(job), expect=expect)

    def _exited(self) -> list[Child]:
        return [c for c in self._children if c.process and c.process.returncode is not None]

    def _is_dead_child(self, pid: int) -> bool:
        return pid in self._dead or any(c.process and c.process.pid == pid for c in self._exited())


def _has_refused(exited: Sequence[Child]) -> bool:
    return any(child.process and child.process.returncode == REFUSED for child in exited)


def _alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
