"""Carries out the master's decisions, from a job's first checkpoint to its end."""

import logging
import math
import time
from collections.abc import Callable

import grpc

from shoal.cluster.membership import Membership
from shoal.cluster.net.rpc import STORAGE_FAILED, CallError
from shoal.cluster.peers import Peers
from shoal.cluster.view import PSERVER, STOPPED, TRAINER
from shoal.errors import ShoalError
from shoal.job.record import DeposedError, JobRecord
from shoal.master import decisions
from shoal.master.background import TICK_SECONDS, Background
from shoal.master.checkpoints.commits import Commits
from shoal.master.checkpoints.files import CheckpointFiles
from shoal.master.checkpoints.interval import Interval
from shoal.master.decisions import Action, Barrier, Situation
from shoal.master.reporting.charts import Charts
from shoal.master.shards import Shards
from shoal.master.training import Training
from shoal.process.logs import log
from shoal.process.outages import Outage, waiting_for_storage
from shoal.process.settings import Settings
from shoal.proto.job_pb2 import Hooks, Job, Recovery
from shoal.proto.pserver_pb2 import LedgerReply

_RETRY_SECONDS = 1.0
_STORAGE_CODES = (STORAGE_FAILED, grpc.StatusCode.RESOURCE_EXHAUSTED)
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
        self._background = background = Background(membership, self._meanwhile)
        self._shards, self._charts = Shards(peers, record), Charts(files.dir, background)
        self._commits = Commits(membership, record, files, self._shards, training, background)
        self._inherited = record.job.generation  # from the last term
        self._saved_at = time.monotonic()
        self._outage, self._retry_at = Outage(settings.storage_timeout), 0.0
        self._resign_at = self._hurry_at = math.inf
        self._held_up_at: tuple[int, int] | None = None  # while the record tells of a hold-up
        self._resigned = False
        self._trains_on = False  # beside the checkpoint that is being written
        self._interval = Interval(settings.checkpoint_interval, time.time())
        self._interval_seconds = self._interval.seconds([], time.time())

    def run(self) -> None:
        """Return when the job has finished or this master resigns. A ShoalError fails the job."""
        while not self._resigned and self._record.job.state != Job.FINISHED:
            action, reason = self._decide()
            self._chart()
            if _may_end(action, reason):  # so that whoever sees the job end finds all points
                self._charts.flush()
            self._act(action, reason)

    def _chart(self) -> None:
        with self._membership.changed:
            points = self._training.take_points(time.monotonic())
        self._charts.add(points)

    def _decide(self) -> tuple[Action, Barrier | None]:
        with self._membership.changed:
            situation = self._situation()
            action, reason = decisions.next_action(situation), decisions.barrier(situation)
            self._hold(reason is not None)
            if action is Action.WAIT:
                self._membership.changed.wait(TICK_SECONDS)
            return action, reason

    def _meanwhile(self, done: Callable[[], bool]) -> None:
        with self._membership.changed:
            action, reason = decisions.during_io(self._situation())
            if self._trains_on:
                self._hold(reason is not None)
            if action is Action.WAIT or not self._trains_on:
                action = Action.WAIT
                if not done():
                    self._membership.changed.wait(TICK_SECONDS)
        if self._trains_on:
            self._chart()
        if not done():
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
                case Action.FAIL:
                    raise ShoalError(self._training.failure)
                case Action.RESIGN:
                    self._resigned = True
        except (CallError, OSError) as error:
            self._setback(action, error)
        self._membership.say_waiting()

    def _situation(self) -> Situation:
        """Raises DeposedError. The caller holds the condition."""
        self._record.check_leading()
        if self._training.roster.gate.successor:
            raise DeposedError
        membership, job, now = self._membership, self._record.job, time.monotonic()
        view, wanted = membership.view, self._wanted_shards()
        staying, grace = {shard.id for shard in view.staying(PSERVER)}, self._settings.grace_period
        shard_leaving = any(shard.id not in staying for shard in job.shards)
        if membership.leaving:
            self._resign_at = min(self._resign_at, now + grace)
        pressed = membership.leaving or shard_leaving or self._training.failure
        self._hurry_at = min(self._hurry_at, now + grace / 2) if pressed else math.inf
        interval = max(self._interval_seconds, _LEAST_INTERVAL_SECONDS)
        cluster = Situation(
            intact=view.has_shards(job),
            enough_shards=len(staying) >= wanted,
            shard_leaving=shard_leaving,
            resized=len(job.shards) != wanted,
            stop=view.stop,
            leaving=membership.leaving,
            trainers=bool(view.staying(TRAINER)),
            interval_over=self._training.step > job.step and now >= self._saved_at + interval,
            backing_off=now < self._retry_at or now > self._resign_at,
            hurried=now > self._hurry_at,
        )
        if self._training.meet_supply(now):
            membership.changed.notify_all()
        return self._training.assess(cluster, now)

    def _wanted_shards(self) -> int:
        return self._membership.view.wanted_shards(self._settings.shards)

    def _hold(self, held: bool) -> None:
        with self._membership.changed:
            if self._training.hold(held):
                self._membership.changed.notify_all()

    def _keep_record_current(self) -> None:
        training, record, now = self._training, self._record, time.monotonic()
        with self._membership.changed:
            zero = training.roster.global_zero() if training.has_hooks else record.job.global_zero
            if (overdue := training.chase_calls(now)) is not None:
                self._membership.changed.notify_all()
            news, job = training.take_news(), record.job
        shards, goal = self._wanted_shards(), training.goal or job.goal
        wanted = {"pservers": shards, "global_zero": zero, "goal": goal}
        wanted["checkpoint_interval"] = self._interval_seconds
        if any(value != getattr(job, name) for name, value in wanted.items()):
            record.write(**wanted)
        for who, text in news.put_out.items():
            log.warning("%s", text)
            record.write(**record.recovery(f"{who} is put out of the job", training.step))
        if hold_up := overdue or news.hold_up:
            self._note_hold_up(hold_up)
        elif self._held_up_at and training.position not in (None, self._held_up_at):
            self._held_up_at = None
            record.write(reason="")

    def _recover(self) -> None:
        name, manifest = self._background.run(self._files.require, self._record.job.checkpoint)
        view, record, job = self._membership.view, self._record, self._record.job
        shards = view.staying(PSERVER)[: job.pservers]
        if len(shards) < job.pservers:
            return
        generation = max(job.generation, *(m.generation for m in view.members.values())) + 1
        with self._membership.changing():
            self._training.roll_back(manifest)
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
        if gone:
            self._warn_of_churn(name.step)

    def _load(self) -> None:
        """Have the shards load, unless they have, and go on from what they hold."""
        job, shards = self._record.job, self._shards
        self._background.run(self._files.abort_uploads)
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
        self._charts.restart(step)
        self._note_stored()

    def _note_stored(self) -> None:
        """A checkpoint has been written or loaded."""
        self._saved_at, deaths = time.monotonic(), [loss.time for loss in self._shard_losses()]
        self._interval_seconds = self._interval.seconds(deaths, time.time())
        self._outage.end()

    def _shard_losses(self) -> list[Recovery]:
        return [each for each in self._record.job.recoveries if each.cause.startswith(PSERVER)]

    def _reclaim(self) -> None:
        training, staged = self._training, None
        with self._membership.changed:
            gone = training.begin_reclaim()
        try:
            staged = set.intersection(*(set(reply.staged) for reply in self._read_ledgers()))
        finally:
            with self._membership.changing():
                reclaimed = training.reclaim(gone, staged, time.monotonic())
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
        began, fixed = time.monotonic(), []

        def on_fixed() -> None:
            with self._membership.changing():
                fixed.append(time.monotonic())
                self._trains_on = reason is Barrier.INTERVAL

        try:
            saved = self._commits.commit(reason, ledger, on_fixed)
        finally:
            self._trains_on = False
        if saved:
            if fixed and ledger:
                held, writing = fixed[0] - began, time.monotonic() - fixed[0]
                log.info("saved step %d, which held training for %.3f s", ledger.steps, held)
                self._interval.note_cost(held, writing)
            self._note_stored()
            self._resigned = reason is Barrier.RESIGN
            if reason in (Barrier.FAIL, Barrier.FULL):
                raise ShoalError(self._training.failure or self._training.full)

    def _setback(self, action: Action, error: CallError | OSError) -> None:
        """A shard or the storage failed. Training goes on if it can, and the action is tried again."""
        storage = isinstance(error, OSError) or error.code in _STORAGE_CODES
        now = time.monotonic()
        pause = self._outage.pause(now) if storage else _RETRY_SECONDS
        if storage and action is Action.CHECKPOINT:  # to give up would lose more than to wait
            log.warning("cannot write a checkpoint, and keeps the last one: %s", error)
            self._note_hold_up(f"a checkpoint that cannot be written: {error}")
        elif storage:
            self._outage.check(error, now)
            log.warning("waiting for %s", waiting_for_storage(error))
            self._note_hold_up(waiting_for_storage(error))
        elif self._membership.view.has_shards(self._record.job):
            self._note_hold_up(f"the shards: {error}")
        if action is Action.CHECKPOINT:
            self._retry_at = now + pause
            self._hold(False)
        else:
            self._membership.pause(pause)

    def _warn_of_churn(self, step: int) -> None:
        if (count := sum(loss.step == step for loss in self._shard_losses())) > 1:
            log.warning(
                "shards die more often than the job checkpoints: it has gone back to step %d, %d "
                "times. Lower --checkpoint-interval, which is %g s, or give them steadier machines",
                *(step, count, self._interval_seconds),
            )

    def _note_hold_up(self, reason: str) -> None:
        """It stays in the record until the job moves again."""
        self._held_up_at = self._training.position
        self._record.write(reason=reason)


def _may_end(action: Action, reason: Barrier | None) -> bool:
    if action is Action.CHECKPOINT:
        return reason not in (Barrier.INTERVAL, Barrier.KEEP)
    return action in (Action.STOP, Action.FAIL, Action.RESIGN)
