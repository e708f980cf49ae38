"""Runs this node's share of a job's roles, and restarts those that die."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, Self

from shoal.cluster.net.access import Access
from shoal.cluster.peers import Peers
from shoal.cluster.store.interface import StoreError
from shoal.cluster.store.messages import encode
from shoal.cluster.view import ENDS, JOB_KEY, MASTER, PREDICTED_KEY, PSERVER, TRAINER
from shoal.job.run import Run, cut_short
from shoal.job.status import ask_master
from shoal.job.stopping import StopRequest
from shoal.launch.children import Child, Spawner, describe_exit, end
from shoal.launch.node import Node
from shoal.process import forks
from shoal.process.exits import FAILED, LEFT, REFUSED
from shoal.process.logs import log
from shoal.process.settings import Settings
from shoal.proto.job_pb2 import Job, Member, NodeEntry

# More than a batch's tries, so that a batch that kills its trainer is named first.
_MOST_DEATHS = 6
_MASTERS = 2  # if there are as many nodes
TICK_SECONDS = 0.25
_TRAINER_GRACE_SECONDS = 5.0
_STRAGGLER_SECONDS = 30.0


class Launcher:
    """Without a script it starts no trainers: the calling process is the one."""

    def __init__(self, settings: Settings, script: Sequence[str] | None) -> None:
        # On Ray, `shoal scale` changes the number of nodes instead.
        self._scalable = settings.trainer_count if script and not settings.ray else 0
        self._node = Node(settings, NodeEntry(trainers=self._scalable, trains=bool(script)))
        self.settings, self._dir = self._node.settings, self._node.dir
        self.failure = ""
        self._script = script
        self._children: list[Child] = []
        self._cleanup = ExitStack()
        self._closing = False
        self._trainers = self._script_status = 0
        self._dead: set[int] = set()
        self._saw_end: set[int] = set()
        self._first_step = self._best_step = 0, 0  # with the fit that each is of
        self._predicted = 0  # that key's revision
        self._ended_at: float | None = None

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            node = cleanup.enter_context(self._node)
            self.settings, watcher = node.settings, node.watcher
            self._watcher, self._run = watcher, Run(watcher)
            self._peers = cleanup.enter_context(closing(Peers(watcher, Access(self.settings))))
            self._stop = StopRequest(watcher, self.settings.lease_ttl)
            self._first_step = watcher.view.job.fit, watcher.view.job.step
            self._spawner = Spawner(self.settings, self._script or (), watcher.wake)
            cleanup.callback(self._spawner.close)
            cleanup.enter_context(forks.in_children(self._spawner.close))
            cleanup.callback(self._end_children)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        with self._watcher.changed:
            self._closing = True
        self._cleanup.__exit__(*error)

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
                    watcher.announce(trains=any(c.role == TRAINER for c in self._children))
            self.failure = self.failure or watcher.head_is_gone()
            with suppress(StoreError):
                self._node.revoke(self._dead.__contains__)
                if self._script and (status := self._outcome()) is not None:
                    return status
            with watcher.changed:
                watcher.changed.wait(TICK_SECONDS)
        if self._script and self.failure:  # without one, the calling process raises it
            outcome = "the job failed" if self._node.is_last else "this node gives up"
            log.error("%s: %s", outcome, self.failure)
        return self._script_status or FAILED

    def _resize(self) -> None:
        if self._run.ended:
            return
        view, node = self._watcher.view, self._node
        if self._script:
            self._resize_trainers(view.wanted_trainers(self._scalable) or 1)
        wanted, nodes = view.wanted_shards(self.settings.shards), len(node.ranks())
        steady = wanted == len(view.job.shards) and view.serves(view.job.generation)
        self._fill(MASTER, node.share(min(nodes, _MASTERS)), [view.master], steady)
        shards = self._fill(PSERVER, node.share(wanted), view.job.shards, steady)
        # It has stood in for a node that is back. A move costs a checkpoint, and so loses no work.
        if steady and len(shards) > math.ceil(wanted / nodes) and view.staying(PSERVER)[wanted:]:
            self._dismiss(shards[-1])

    def _resize_trainers(self, count: int) -> None:
        """Those whose script has ended still count."""
        for child in self._children:
            if child.role == TRAINER and child.rank >= count and not child.dismissed:
                self._dismiss(child)
        self._children += [Child(TRAINER, rank) for rank in range(self._trainers, count)]
        self._trainers = count

    def _fill(
        self, role: str, share: int, in_use: Iterable[Member | None], steady: bool
    ) -> list[Child]:
        """Start what is missing, and end what only stands by beyond that. Return those that stay."""
        own = [c for c in self._children if c.role == role and not c.dismissed]
        self._children += [Child(role) for _ in range(share - len(own))]
        if len(own) > share and steady:
            pids = {member.pid for member in in_use if member and self._node.is_here(member)}
            spare = [c for c in own if not c.process or c.process.pid not in pids]
            for child in spare[: len(own) - share]:
                self._dismiss(child)
        return [child for child in own if not child.dismissed]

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
        if self.settings.spans_nodes and any(node.trains for node in watcher.others):
            return None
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
        ours = [member for member in view.members.values() if self._node.is_here(member)]
        self._saw_end |= {m.pid for m in ours if m.leaving or m.fits > view.job.fit}
        # Those that came only after a stop would wait for another run.
        early = view.older_than(JOB_KEY)
        late = {m.pid for m in ours if m.id not in early and cut_short(view.job)}
        for child in trainers:
            if not (process := child.process) or (process.pid in self._saw_end and not failed):
                continue
            overdue = since_end - (1.0 if failed else _STRAGGLER_SECONDS)
            if overdue > _TRAINER_GRACE_SECONDS:
                process.kill()
            elif (overdue > 0 or process.pid in late) and not child.dismissed:
                if overdue > 0 and not failed:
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
            self._watcher.announce(trains=False, idle=True)
            end(trainers, _TRAINER_GRACE_SECONDS)
            with suppress(StoreError):
                self._node.revoke(self._is_dead_child)
        except BaseException:
            end(servers, 0)
            raise
        end(servers, self.settings.grace_period + 1)
        with suppress(StoreError):
            self._stop.withdraw()
            view = self._watcher.refresh()
            self._node.revoke(self._is_dead_child)
            if not self._node.is_last:
                return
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
