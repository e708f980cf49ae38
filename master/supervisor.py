"""Carries out the decisions of recovery, from a job's first checkpoint to its end."""

import logging
import time
from pathlib import Path

import grpc

from shoal.cluster.membership import Membership
from shoal.cluster.net.rpc import CallError
from shoal.cluster.peers import Peers
from shoal.cluster.view import MASTER, PSERVER, STOPPED, TRAINER
from shoal.data.plan import Plan
from shoal.errors import ShoalError
from shoal.job.record import DeposedError, Record
from shoal.master.checkpoints.commits import Cuts
from shoal.master.checkpoints.files import Checkpoints
from shoal.master.decisions import (
    Action,
    Barrier,
    Situation,
    barrier,
    common_ledger,
    next_action,
    reached,
)
from shoal.master.ledgers import Ledgers
from shoal.master.reporting.events import Events
from shoal.master.shards import Shards
from shoal.master.training import Dispatcher
from shoal.process.exits import GRACE_SECONDS
from shoal.process.settings import Settings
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
        self._membership, self._settings = membership, settings
        self._record, self._checkpoints, self._dispatcher = record, checkpoints, dispatcher
        self._plan = Plan(dispatcher.manifest.spec, dispatcher.manifest.plan)
        shards = Shards(peers, record)
        self._ledgers = Ledgers(membership, shards, dispatcher)
        self._cuts = Cuts(record, checkpoints, shards, dispatcher)
        self._events = Events(Path(record.job.dir))
        self._inherited = record.job.generation  # from the last term
        self._saved_at = time.monotonic()
        self._back_off = self._retry_at = 0.0
        self._resign_at = float("inf")
        self._held_up_at: tuple[int, int] | None = None  # while the record tells of a hold-up
        self._resigned = False

    def run(self) -> None:
        """Return when the job has finished or this master resigns. A ShoalError fails the job."""
        while not self._resigned and self._record.job.state != Job.FINISHED:
            action, reason = self._decide()
            self._keep_record_current()
            if points := self._dispatcher.take_points():
                self._events.write(points)
            try:
                self._act(action, reason)
            except (CallError, OSError) as error:
                self._setback(action, error)
            self._membership.say_waiting()

    def _act(self, action: Action, reason: Barrier | None) -> None:
        if action is Action.RECOVER:
            self._recover()
        elif action is Action.LOAD:
            self._load()
        elif action is Action.RECLAIM:
            self._reclaim()
        elif action is Action.REWIND:
            self._cuts.rewind()
        elif action is Action.SEAL:
            self._ledgers.seal(self._dispatcher.hooks)
        elif action is Action.NOTE:
            self._note()
        elif action is Action.CUT and reason:
            self._cut(reason)
        elif action is Action.STOP:
            self._cuts.finish(self._checkpoints.require()[0], STOPPED)
        elif action is Action.RESIGN:
            self._resigned = True

    def _keep_record_current(self) -> None:
        dispatcher, job = self._dispatcher, self._record.job
        if (wanted := self._wanted_shards()) != job.pservers:
            self._record.write(pservers=wanted)
        agenda = dispatcher.roster.agenda
        if agenda and agenda.wanted and (zero := dispatcher.global_zero()) != job.global_zero:
            self._record.write(global_zero=zero)
        if self._held_up_at and self._position() not in (None, self._held_up_at):
            self._held_up_at = None
            self._record.write(reason="")
        with self._membership.changed:
            overdue = dispatcher.chase_calls(self._settings.task_timeout)
        if overdue:
            self._note_hold_up(overdue)

    def _decide(self) -> tuple[Action, Barrier | None]:
        dispatcher, changed = self._dispatcher, self._membership.changed
        with changed:
            if not self._record.leading(self._membership.view):
                raise DeposedError
            if dispatcher.failure:
                raise ShoalError(dispatcher.failure)
            if self._membership.leaving:
                self._resign_at = min(self._resign_at, time.monotonic() + GRACE_SECONDS)
            situation = self._situation()
            action, reason = next_action(situation), barrier(situation)
            self._hold(reason is not None)
            if action is Action.WAIT:
                changed.wait(_TICK_SECONDS)
            return action, reason

    def _situation(self) -> Situation:
        view, job, dispatcher = self._membership.view, self._record.job, self._dispatcher
        queue, wanted, now = dispatcher.queue, self._wanted_shards(), time.monotonic()
        calls, agenda = dispatcher.calls(), dispatcher.roster.agenda
        staying = {shard.id for shard in view.staying(PSERVER)}
        interval = max(self._settings.checkpoint_interval, _LEAST_INTERVAL_SECONDS)
        halted = bool(agenda) and dispatcher.halted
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
            rewind_due=dispatcher.rewind_due,
            keep_due=dispatcher.keep_due,
            hooks_due=halted or bool(dispatcher.due()),
            sealed=dispatcher.sealed is not None and not halted,
            answered=bool(calls and calls.answer),
            done=bool(
                queue and agenda and not halted and agenda.done(dispatcher.hooks, queue.step)
            ),
            full=bool(dispatcher.full),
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
        dispatcher = self._dispatcher
        with self._membership.changed:
            if (queue := dispatcher.queue) and queue.held != held:
                queue.held = held
                self._membership.changed.notify_all()

    def _recover(self) -> None:
        view, job = self._membership.view, self._record.job
        shards = view.staying(PSERVER)[: job.pservers]
        if len(shards) < job.pservers:
            return
        name, manifest = self._checkpoints.require()
        generation = max(job.generation, *(m.generation for m in view.members.values())) + 1
        self._dispatcher.install(generation, None)
        gone = [shard.id for shard in job.shards if shard.id not in view.members]
        self._record.write(
            **self._record.pointer(name, manifest.ledger),
            **self._record.recovery(f"{gone[0]} was lost", name.step) if gone else {},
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
            self._ledgers.load(job.generation, self._checkpoints.folder(job.checkpoint), self._plan)
        except CallError as error:
            if error.code == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise ShoalError(f"The job cannot start: {error}.") from None
            if error.code != grpc.StatusCode.DATA_LOSS:
                raise
            self._checkpoints.reject(job.checkpoint, str(error))
            self._record.write(state=Job.RECOVERING, shards=[])
            return
        step, noted = self._dispatcher.status().step, {}
        if job.generation == self._inherited:
            noted, self._inherited = self._record.recovery("a master began a new term", step), 0
        self._record.write(state=Job.RUNNING, reason="", **noted)
        self._events.restart(step)
        self._saved_at = time.monotonic()

    def _reclaim(self) -> None:
        dispatcher, staged = self._dispatcher, None
        with self._membership.changed:
            gone, dispatcher.bad_records_reported = dispatcher.gone(), False
        try:
            staged = set.intersection(*(set(reply.staged) for reply in self._ledgers.read()))
        finally:
            with self._membership.changed:
                lost = [trainer for trainer in gone if dispatcher.bury(trainer, staged)]
                stuck = [dispatcher.give_up_on(trainer, staged) for trainer in self._stalled()]
                self._membership.changed.notify_all()
        if lost:
            who = f"{len(lost)} trainers were" if lost[1:] else f"{lost[0]} was"
            self._record.write(**self._record.recovery(f"{who} lost", dispatcher.status().step))
        if stuck:
            self._note_hold_up(stuck[0])

    def _note(self) -> None:
        with self._membership.changed:
            calls, agenda = self._dispatcher.calls(), self._dispatcher.roster.agenda
        if calls and calls.answer and agenda:
            self._ledgers.seal(agenda.after_hook(self._dispatcher.hooks, calls.answer))

    def _cut(self, reason: Barrier) -> None:
        ledger = common_ledger([reply.ledger for reply in self._ledgers.read()])
        with self._membership.changed:
            now = self._situation()
        # The ledgers may have shown a batch that some shard lacks, or a request to stop.
        if barrier(now) is not reason or not reached(now) or (ledger is None and now.level):
            return
        if self._cuts.cut(reason, ledger, lambda: self._hold(reason is not Barrier.INTERVAL)):
            self._saved_at, self._back_off = time.monotonic(), 0.0
            self._resigned = reason is Barrier.RESIGN
            if reason is Barrier.FULL:
                raise ShoalError(self._dispatcher.full)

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

    def _position(self) -> tuple[int, int] | None:
        queue = self._dispatcher.queue
        return (queue.step, self._dispatcher.hooks.serial) if queue else None

    def _note_hold_up(self, reason: str) -> None:
        """It stays in the record until the job moves again."""
        self._held_up_at = self._position()
        self._record.write(reason=reason)
