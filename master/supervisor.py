"""Carries out the decisions of recovery, from a job's first checkpoint to its end."""

import logging
import time
from pathlib import Path
from typing import Any

import grpc

from shoal.checkpoint.folders import Name
from shoal.checkpoint.manifest import DamagedError, read_manifest
from shoal.checkpoint.outputs import write_outputs
from shoal.cluster.exits import GRACE_SECONDS
from shoal.cluster.membership import Membership
from shoal.cluster.peers import Peers
from shoal.cluster.rpc import CallError
from shoal.cluster.settings import Settings
from shoal.cluster.view import MASTER, PSERVER, STOPPED, TRAINER
from shoal.data.catalog import Catalog
from shoal.data.plan import Plan
from shoal.errors import ShoalError
from shoal.master.checkpoints import Checkpoints
from shoal.master.dispatcher import Dispatcher
from shoal.master.queue import Queue
from shoal.master.record import DeposedError, Record
from shoal.master.recovery import Action, Barrier, Situation, barrier, common_ledger, next_action
from shoal.master.shards import Shards
from shoal.master.skips import check_skips
from shoal.master.step_queue import StepQueue
from shoal.master.task_queue import TaskQueue
from shoal.proto import job_pb2, pserver_pb2
from shoal.proto.job_pb2 import Job

log = logging.getLogger("shoal")

_TICK_SECONDS = 0.25
_RETRY_SECONDS = 1.0
_MOST_BACK_OFF_SECONDS = 30.0
_LEAST_INTERVAL_SECONDS = 0.01  # some work must be granted between two checkpoints


class Supervisor:
    def __init__(
        self,
        membership: Membership,
        peers: Peers,
        settings: Settings,
        record: Record,
        checkpoints: Checkpoints,
        dispatcher: Dispatcher,
    ) -> None:
        assert dispatcher.manifest
        self._membership, self._peers, self._settings = membership, peers, settings
        self._record, self._checkpoints, self._dispatcher = record, checkpoints, dispatcher
        self._manifest = dispatcher.manifest
        self._plan = Plan(self._manifest.spec, self._manifest.plan)
        self._saved_at = time.monotonic()
        self._back_off = self._retry_at = 0.0
        self._resign_at = float("inf")
        self._held_up_at: int | None = None  # the step, while the record tells of a hold-up
        self._done = False

    def run(self) -> None:
        """Return when the job has finished or this master resigns. A ShoalError fails the job."""
        while not self._done:
            action, reason = self._decide()
            self._keep_record_current()
            try:
                if action is Action.RECOVER:
                    self._recover()
                elif action is Action.LOAD:
                    self._load()
                elif action is Action.RECLAIM:
                    self._reclaim()
                elif action is Action.CUT and reason:
                    self._cut(reason)
                elif action is Action.STOP:
                    self._finish(self._newest()[0], STOPPED)
                elif action is Action.RESIGN:
                    self._done = True
            except (CallError, OSError) as error:
                self._setback(action, error)
            self._membership.say_waiting()

    def _keep_record_current(self) -> None:
        if (wanted := self._wanted_shards()) != self._record.job.pservers:
            self._record.write(pservers=wanted)
        queue = self._dispatcher.queue
        if self._held_up_at is not None and queue and queue.step != self._held_up_at:
            self._held_up_at = None
            self._record.write(reason="")

    def _decide(self) -> tuple[Action, Barrier | None]:
        dispatcher, changed = self._dispatcher, self._membership.changed
        with changed:
            if not self._record.leading(self._membership.view):
                raise DeposedError
            if dispatcher.failure:
                raise ShoalError(dispatcher.failure)
            now = time.monotonic()
            if self._membership.leaving:
                self._resign_at = min(self._resign_at, now + GRACE_SECONDS)
            situation = self._situation(now)
            action, reason = next_action(situation), barrier(situation)
            self._hold(reason is not None)
            if action is Action.WAIT:
                changed.wait(_TICK_SECONDS)
            return action, reason

    def _situation(self, now: float) -> Situation:
        view, job, dispatcher = self._membership.view, self._record.job, self._dispatcher
        queue, wanted = dispatcher.queue, self._wanted_shards()
        staying = {shard.id for shard in view.staying(PSERVER)}
        interval = max(self._settings.checkpoint_interval, _LEAST_INTERVAL_SECONDS)
        return Situation(
            intact=view.has_shards(job),
            enough_shards=len(staying) >= wanted,
            shard_leaving=any(shard.id not in staying for shard in job.shards),
            resized=len(job.shards) != wanted,
            loaded=queue is not None,
            stop=view.stop,
            leaving=self._membership.leaving,
            successor=any(master.id != self._membership.id for master in view.staying(MASTER)),
            trainers=bool(view.staying(TRAINER)),
            ledgers_due=bool(dispatcher.gone() or self._stalled())
            or dispatcher.bad_records_reported,
            at_limit=bool(queue and dispatcher.goal and queue.step >= queue.limit),
            interval_over=bool(
                queue and queue.step > job.step and now >= self._saved_at + interval
            ),
            backing_off=now < self._retry_at or now > self._resign_at,
            busy=bool(queue and queue.busy),
            level=not queue or queue.level,
        )

    def _stalled(self) -> list[str]:
        queue = self._dispatcher.queue
        return queue.stalled(time.monotonic(), self._settings.task_timeout) if queue else []

    def _wanted_shards(self) -> int:
        scale, flag = self._membership.view.scale, self._settings.shards
        return scale.pservers if scale and scale.pservers_flag == flag else flag

    def _hold(self, held: bool) -> None:
        with self._membership.changed:
            queue = self._dispatcher.queue
            if queue and queue.held != held:
                queue.held = held
                self._membership.changed.notify_all()

    def _shards(self) -> Shards:
        return Shards(self._peers, self._record.job, self._record.leading)

    def _newest(self) -> tuple[Name, job_pb2.Manifest]:
        if newest := self._checkpoints.newest():
            return newest
        raise ShoalError(f"The checkpoints in {self._record.job.dir!r} have been deleted.")

    def _recover(self) -> None:
        view, job = self._membership.view, self._record.job
        shards = view.staying(PSERVER)[: job.pservers]
        if len(shards) < job.pservers:
            return
        name, manifest = self._newest()
        generation = max(job.generation, *(m.generation for m in view.members.values())) + 1
        self._dispatcher.install(generation, None)
        self._record.write(
            **_pointer(name, manifest.ledger),
            state=Job.RECOVERING,
            generation=generation,
            shards=shards,
            reason="",
        )
        level = logging.WARNING if job.shards else logging.INFO
        lost = "a shard is gone; " if job.shards else ""
        log.log(level, "%sgeneration %d starts from step %d", lost, generation, name.step)

    def _load(self) -> None:
        job = self._record.job
        try:
            replies = self._shards().load(self._checkpoints.folder(job.checkpoint))
        except CallError as error:
            if error.code == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise ShoalError(f"The job cannot start: {error}.") from None
            if error.code != grpc.StatusCode.DATA_LOSS:
                raise
            self._checkpoints.reject(job.checkpoint, str(error))
            self._record.write(state=Job.RECOVERING, shards=[])
            return
        ledgers = [reply.ledger for reply in replies]
        queue: Queue = (StepQueue if self._plan.sync else TaskQueue)(self._plan, ledgers)
        self._dispatcher.install(job.generation, queue)
        self._record.write(state=Job.RUNNING, reason="")
        self._saved_at = time.monotonic()

    def _read_ledgers(self) -> list[pserver_pb2.LedgerReply]:
        queue = self._dispatcher.queue
        assert queue
        replies = self._shards().ledgers(queue.step)
        ledgers = [reply.ledger for reply in replies]
        with self._membership.changed:
            queue.observe(ledgers)
            self._membership.changed.notify_all()
        if goal := self._dispatcher.goal:
            catalog = Catalog(self._manifest.files)
            check_skips(ledgers[0], catalog, self._dispatcher.max_bad_records, goal[0])
        return replies

    def _reclaim(self) -> None:
        dispatcher, staged = self._dispatcher, None
        with self._membership.changed:
            gone, dispatcher.bad_records_reported = dispatcher.gone(), False
        try:
            replies = self._read_ledgers()
            staged = set.intersection(*(set(reply.staged) for reply in replies))
        finally:
            with self._membership.changed:
                for trainer in gone:
                    dispatcher.bury(trainer, staged)
                stuck = [dispatcher.give_up_on(trainer, staged) for trainer in self._stalled()]
                self._membership.changed.notify_all()
        if stuck:
            self._note_hold_up(stuck[0])

    def _cut(self, reason: Barrier) -> None:
        """At the barrier, save the shards' state, and then do what the barrier was for."""
        ledger = common_ledger([reply.ledger for reply in self._read_ledgers()])
        queue, job, name = self._dispatcher.queue, self._record.job, None
        assert queue
        if ledger is None:
            may_wait = reason in (Barrier.FINISH, Barrier.INTERVAL)
            if may_wait or queue.level or self._membership.view.staying(TRAINER):
                return  # until the batches that some shard lacks have landed
            log.warning("a dead trainer's last batch is on only some shards, so none can be saved")
        elif ledger.steps > job.step:
            name = self._checkpoints.take(
                job,
                self._shards(),
                self._manifest,
                ledger,
                on_saved=lambda: self._hold(reason is not Barrier.INTERVAL),
            )
            if not name:
                return
        goal = self._dispatcher.goal
        if reason in (Barrier.FINISH, Barrier.STOP) and goal and ledger and ledger.steps >= goal[0]:
            self._finish(name or self._newest()[0], goal[1])
        elif reason is Barrier.STOP:
            self._finish(name or self._newest()[0], STOPPED)
        else:
            changes = _pointer(name, ledger) if name and ledger else {}
            if reason is Barrier.RELEASE:
                changes |= {"state": Job.RECOVERING, "shards": []}
                self._dispatcher.install(job.generation, None)
            self._record.write(**changes)
            if name:
                self._checkpoints.prune(name)
            self._saved_at, self._back_off = time.monotonic(), 0.0
            self._done = reason is Barrier.RESIGN

    def _finish(self, name: Name, why: str) -> None:
        folder = self._checkpoints.folder(name)
        try:
            manifest = read_manifest(folder)
            write_outputs(Path(self._record.job.dir), folder, manifest)
        except DamagedError as error:
            self._checkpoints.reject(str(name), str(error))
            self._record.write(state=Job.RECOVERING, shards=[])
            return
        except OSError:
            # The next try must use this checkpoint, not write one more to a full disk.
            self._record.write(checkpoint=str(name), step=name.step)
            self._checkpoints.prune(name)
            raise
        self._record.write(
            **_pointer(name, manifest.ledger),
            state=Job.FINISHED,
            reason=why,
            global_zero=self._dispatcher.global_zero(),
        )
        self._checkpoints.prune(name)
        self._done = True

    def _setback(self, action: Action, error: CallError | OSError) -> None:
        """A shard or the disk failed. Training goes on if it can, and the action is tried again."""
        disk = isinstance(error, OSError) or error.code == grpc.StatusCode.RESOURCE_EXHAUSTED
        if action is Action.CUT:
            longer = min(_MOST_BACK_OFF_SECONDS, max(_RETRY_SECONDS, 2 * self._back_off))
            self._back_off = longer if disk else _RETRY_SECONDS
            self._retry_at = time.monotonic() + self._back_off
            self._hold(False)
        else:
            self._membership.pause(_RETRY_SECONDS)
        if disk:
            log.warning("cannot write a checkpoint, and keeps the last one: %s", error)
            self._note_hold_up(f"a checkpoint that cannot be written: {error}")
        elif self._membership.view.has_shards(self._record.job):
            self._note_hold_up(f"the shards: {error}")

    def _note_hold_up(self, reason: str) -> None:
        """It stays in the record until the job moves again."""
        queue = self._dispatcher.queue
        self._held_up_at = queue.step if queue else None
        self._record.write(reason=reason)


def _pointer(name: Name, ledger: job_pb2.Ledger) -> dict[str, Any]:
    return {"checkpoint": str(name), "epoch": ledger.epoch, "step": ledger.steps}
