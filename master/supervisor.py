"""Carries out the master's decisions, from a job's first checkpoint to its end."""

import logging
import time
from pathlib import Path

import grpc

from shoal.cluster.membership import Membership
from shoal.cluster.net.rpc import CallError
from shoal.cluster.peers import Peers
from shoal.cluster.view import MASTER, PSERVER, STOPPED, TRAINER
from shoal.errors import ShoalError
from shoal.job.record import JobRecord
from shoal.master import decisions
from shoal.master.background import TICK_SECONDS, Background
from shoal.master.checkpoints.commits import Commits
from shoal.master.checkpoints.files import CheckpointFiles
from shoal.master.decisions import Action, Barrier, Situation
from shoal.master.reporting.events import Events
from shoal.master.shards import Shards
from shoal.master.training import Training
from shoal.process.exits import GRACE_SECONDS
from shoal.process.logs import log
from shoal.process.settings import Settings
from shoal.proto.job_pb2 import Hooks, Job
from shoal.proto.pserver_pb2 import LedgerReply

_RETRY_SECONDS = 1.0
_MOST_BACK_OFF_SECONDS = 30.0
_LEAST_INTERVAL_SECONDS = 0.01  # some work must be granted between two checkpoints


class Supervisor:
    def __init__(
        self,
        membership: Membership,
        peers: Peers,
        settings: Settings,
        record: JobRecord,
        files: CheckpointFiles,
        training: Training,
    ) -> None:
        self._membership, self._settings = membership, settings
        self._record, self._files, self._training = record, files, training
        self._shards, self._events = Shards(peers, record), Events(Path(record.job.dir))
        self._background = background = Background(membership, self._meanwhile)
        self._commits = Commits(membership, record, files, self._shards, training, background)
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
            with self._membership.changed:
                points = self._training.take_points(time.monotonic())
            if points:  # first, so that whoever sees the job end finds them all
                self._background.run(self._events.write, points)
            self._act(action, reason)

    def _decide(self) -> tuple[Action, Barrier | None]:
        with self._membership.changed:
            situation = self._situation()
            if self._training.failure:
                raise ShoalError(self._training.failure)
            action, reason = decisions.next_action(situation), decisions.barrier(situation)
            self._hold(reason is not None)
            if action is Action.WAIT:
                self._membership.changed.wait(TICK_SECONDS)
            return action, reason

    def _meanwhile(self) -> None:
        with self._membership.changed:
            action = decisions.action_during_io(self._situation())
        self._act(action, None)

    def _act(self, action: Action, reason: Barrier | None) -> None:
        self._keep_record_current()
        try:
            match action:
                case Action.RECOVER:
                    self._recover()
                case Action.LOAD:
                    self._load()
                case Action.RECLAIM:
                    self._reclaim()
                case Action.REWIND:
                    self._commits.rewind()
                case Action.SEAL:
                    self._seal()
                case Action.CHECKPOINT if reason:
                    self._checkpoint(reason)
                case Action.STOP:
                    self._commits.finish(None, STOPPED)
                case Action.RESIGN:
                    self._resigned = True
        except (CallError, OSError) as error:
            self._setback(action, error)
        self._membership.say_waiting()

    def _situation(self) -> Situation:
        """Raises DeposedError. The caller holds the condition."""
        self._record.check_leading()
        membership, job, now = self._membership, self._record.job, time.monotonic()
        view, wanted = membership.view, self._wanted_shards()
        if membership.leaving:
            self._resign_at = min(self._resign_at, now + GRACE_SECONDS)
        staying = {shard.id for shard in view.staying(PSERVER)}
        interval = max(self._settings.checkpoint_interval, _LEAST_INTERVAL_SECONDS)
        cluster = Situation(
            intact=view.has_shards(job),
            enough_shards=len(staying) >= wanted,
            shard_leaving=any(shard.id not in staying for shard in job.shards),
            resized=len(job.shards) != wanted,
            stop=view.stop,
            leaving=membership.leaving,
            successor=any(master.id != membership.id for master in view.staying(MASTER)),
            trainers=bool(view.staying(TRAINER)),
            interval_over=self._training.step > job.step and now >= self._saved_at + interval,
            backing_off=now < self._retry_at or now > self._resign_at,
        )
        return self._training.assess(cluster, now, self._settings.task_timeout)

    def _wanted_shards(self) -> int:
        scale, flag = self._membership.view.scale, self._settings.shards
        return scale.pservers if scale and scale.pservers_flag == flag else flag

    def _hold(self, held: bool) -> None:
        with self._membership.changed:
            if self._training.hold(held):
                self._membership.changed.notify_all()

    def _keep_record_current(self) -> None:
        training, record, now = self._training, self._record, time.monotonic()
        with self._membership.changed:
            zero = training.roster.global_zero() if training.has_hooks else record.job.global_zero
            if (overdue := training.chase_calls(now, self._settings.task_timeout)) is not None:
                self._membership.changed.notify_all()
        if (self._wanted_shards(), zero) != (record.job.pservers, record.job.global_zero):
            record.write(pservers=self._wanted_shards(), global_zero=zero)
        if overdue:
            self._note_hold_up(overdue)
        elif self._held_up_at and training.position not in (None, self._held_up_at):
            self._held_up_at = None
            record.write(reason="")

    def _recover(self) -> None:
        name, manifest = self._background.run(self._files.require)
        view, record, job = self._membership.view, self._record, self._record.job
        shards = view.staying(PSERVER)[: job.pservers]
        if len(shards) < job.pservers:
            return
        generation = max(job.generation, *(m.generation for m in view.members.values())) + 1
        with self._membership.changing():
            self._training.unload()
        gone = [shard.id for shard in job.shards if shard.id not in view.members]
        record.write(
            **record.pointer(str(name), manifest.ledger),
            **record.recovery(f"{gone[0]} was lost", name.step) if gone else {},
            state=Job.RECOVERING,
            generation=generation,
            shards=shards,
            reason="",
        )
        level = logging.WARNING if job.shards else logging.INFO
        lost = "a shard is gone; " if job.shards else ""
        log.log(level, "%sgeneration %d starts from step %d", lost, generation, name.step)

    def _load(self) -> None:
        """Have the shards load, unless they have, and go on from what they hold."""
        job, shards = self._record.job, self._shards
        try:
            replies = self._background.run(shards.load, self._files.folder(job.checkpoint))
        except CallError as error:
            if error.code == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise ShoalError(f"The job cannot start: {error}.") from None
            if error.code != grpc.StatusCode.DATA_LOSS:
                raise
            self._commits.reject(job.checkpoint, str(error))
            return
        ledgers = [reply.ledger for reply in replies]
        hooks = max((ledger.hooks for ledger in ledgers), key=lambda hooks: hooks.serial)
        # The last master may have died with a change on only some shards.
        if any(ledger.hooks.serial != hooks.serial for ledger in ledgers):
            ledgers = [reply.ledger for reply in shards.seal(0, hooks)]
        with self._membership.changing():
            self._training.load(job.generation, shards.barrier, ledgers, time.monotonic())
            step, noted = self._training.step, {}
        if job.generation == self._inherited:
            noted, self._inherited = self._record.recovery("a master began a new term", step), 0
        self._record.write(state=Job.RUNNING, reason="", **noted)
        self._background.run(self._events.restart, step)
        self._saved_at = time.monotonic()

    def _reclaim(self) -> None:
        training, patience, staged = self._training, self._settings.task_timeout, None
        with self._membership.changed:
            gone = training.begin_reclaim()
        try:
            staged = set.intersection(*(set(reply.staged) for reply in self._read_ledgers()))
        finally:
            with self._membership.changing():
                reclaimed = training.reclaim(gone, staged, time.monotonic(), patience)
            for warning in reclaimed.warnings:
                log.warning("%s", warning)
        if lost := reclaimed.lost:
            who = f"{len(lost)} trainers were" if lost[1:] else f"{lost[0]} was"
            self._record.write(**self._record.recovery(f"{who} lost", training.step))
        if reclaimed.hold_up:
            self._note_hold_up(reclaimed.hold_up)

    def _read_ledgers(self) -> list[LedgerReply]:
        replies = self._shards.ledgers(self._training.step)
        with self._membership.changing():
            self._training.observe([reply.ledger for reply in replies])
        return replies

    def _seal(self) -> None:
        """Void every grant, and give the shards the state of the hooks. Training must be held."""
        training, shards = self._training, self._shards
        with self._membership.changed:
            hooks: Hooks | None = training.hooks_to_seal(time.monotonic())
        while hooks:
            try:
                replies = shards.seal(training.step, hooks)
            except CallError:
                with self._membership.changing():
                    training.unload()  # only the shards know what they have
                raise
            with self._membership.changing():
                hooks = training.note_seal(shards.barrier, replies)

    def _checkpoint(self, reason: Barrier) -> None:
        ledger = decisions.common_ledger([reply.ledger for reply in self._read_ledgers()])
        with self._membership.changed:
            now = self._situation()
        # The ledgers may have shown a batch that some shard lacks, or a request to stop.
        if decisions.barrier(now) is not reason or not now.reached or (not ledger and now.level):
            return
        if self._commits.commit(reason, ledger, lambda: self._hold(reason is not Barrier.INTERVAL)):
            self._saved_at, self._back_off = time.monotonic(), 0.0
            self._resigned = reason is Barrier.RESIGN
            if reason is Barrier.FULL:
                raise ShoalError(self._training.full)

    def _setback(self, action: Action, error: CallError | OSError) -> None:
        """A shard or the disk failed. Training goes on if it can, and the action is tried again."""
        disk = isinstance(error, OSError) or error.code == grpc.StatusCode.RESOURCE_EXHAUSTED
        if action is Action.CHECKPOINT:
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
        self._held_up_at = self._training.position
        self._record.write(reason=reason)
