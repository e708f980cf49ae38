"""Answers the trainers of one master's term: what each gets to run, and what went wrong."""

import logging
import time
from collections import Counter
from collections.abc import Collection, Hashable

from shoal.cluster.net.rpc import POLL_SECONDS
from shoal.cluster.view import TRAINER
from shoal.cluster.watcher import Watcher
from shoal.data.catalog import Catalog
from shoal.data.plan import BatchId, Plan
from shoal.errors import JobMismatchError
from shoal.job.agenda import MOST_RESULT_BYTES, TOO_MANY_RESULT_BYTES, hook_name
from shoal.job.spec import check_same
from shoal.master.hooks import Calls
from shoal.master.queues.base import Queue
from shoal.master.reading.supervisor import Dealer
from shoal.master.reporting.monitor import Monitor, Point
from shoal.master.roster import Roster
from shoal.proto import job_pb2
from shoal.proto import master_pb2 as pb

log = logging.getLogger("shoal")

# A batch or call fails the job once it has raised, or its trainer has died in it, this many times.
MOST_TRIES = 4


class Dispatcher:
    """Request threads and the supervisor share this, under the watcher's condition."""

    def __init__(self, watcher: Watcher, job: job_pb2.Job, spec: job_pb2.Spec | None) -> None:
        self._watcher, self._dir, self._term = watcher, job.dir, job.term
        self.closed = False
        self.spec = spec
        self.roster = Roster(job.global_zero)
        self.initializer: tuple[str, str] | None = None  # a trainer, and the folder it is to fill
        self.manifest: job_pb2.Manifest | None = None  # once there is a plan
        self.catalog = Catalog(())
        self.generation = self.barrier = 0
        self.queue: Queue | None = None
        self.dealer: Dealer | None = None  # in its place, in a job that only deals records
        self.hooks = job_pb2.Hooks()
        # The shards' common ledger, from when they are sealed until training goes on.
        self.sealed: job_pb2.Ledger | None = None
        self.halted = False  # a shard has a request that only a barrier can answer
        self.full = ""  # why a shard can take no more, so that the job must be saved and fail
        self._kept = -1  # the serial of the last state whose checkpoint has been kept
        self.bad_records_reported = False
        self.failure = ""
        self.monitor = Monitor()
        self._calls: Calls | None = None
        self._tries: Counter[Hashable] = Counter()

    def open(self, manifest: job_pb2.Manifest) -> None:
        with self._watcher.changed:
            self.manifest, self.catalog = manifest, Catalog(manifest.files)
            self._watcher.changed.notify_all()

    def join(self, request: pb.JoinRequest) -> pb.JoinReply:
        trainer, roster = request.trainer, self.roster
        if request.limits.origin == self._dir:  # it goes on from there anyway
            request.limits.origin = ""
        with self._watcher.changed:
            try:
                check_same(self.spec or request.spec, request.spec)
                _check_origin(roster.origin(), request.limits.origin)
            except JobMismatchError as error:
                return pb.JoinReply(refusal=str(error))
            self.spec, roster.joined[trainer] = self.spec or request.spec, request
            self._watcher.changed.notify_all()

            def asked() -> str:
                chosen, folder = self.initializer or ("", "")
                return folder if chosen == trainer and folder != request.initial_folder else ""

            self._watcher.wait_for(lambda: self.manifest or asked() or self.closed, POLL_SECONDS)
            if not (manifest := self.manifest):
                return pb.JoinReply(initial_folder=asked())
            manifest.embeddings[:] = request.embeddings
            roster.raise_limits(request.limits, Plan(manifest.spec, manifest.plan).epoch_steps)
            self._watcher.changed.notify_all()
            return pb.JoinReply(plan=manifest.plan, files=manifest.files, dir=self._dir)

    def next(self, request: pb.NextRequest) -> pb.NextReply:
        trainer, changed, roster = request.trainer, self._watcher.changed, self.roster
        with changed:
            if trainer not in roster.joined or not roster.agenda:
                return pb.NextReply(join=True)
            self._hear(request)
            if request.leave or request.HasField("failure"):
                self._release(trainer)
                return pb.NextReply()
            deadline, waited = time.monotonic() + POLL_SECONDS, False
            if (work := self._take(request)) or not self._is_routine(request):
                changed.notify_all()
            while not work and not self.closed and trainer in roster.joined:
                if (left := deadline - time.monotonic()) <= 0:
                    break
                changed.wait(left)
                work, waited = self._take(request), True
            reply = pb.NextReply(
                step=self.queue.step if self.queue else 0,
                total_steps=roster.agenda.goal[0],
                global_zero=trainer == self.global_zero(),
            )
            if not work:
                return reply
            work.generation, work.term, work.barrier = self.generation, self._term, self.barrier
            if not request.HasField("serial") or request.serial != self.hooks.serial:
                reply.hooks.CopyFrom(self.hooks)
            if isinstance(work, pb.Call):
                reply.call.CopyFrom(work)
            else:
                work.waited = waited
                reply.grant.CopyFrom(work)
                if waited and self.queue and self.queue.plan.sync:
                    changed.notify_all()  # this may have dealt to the others too
            return reply

    def status(self) -> pb.StatusReply:
        with self._watcher.changed:
            if self.dealer:
                return self.dealer.status()
            if not (queue := self.queue):
                return pb.StatusReply()
            plan, agenda, now = queue.plan, self.roster.agenda, time.monotonic()
            report = self.monitor.report(now, plan.epoch_steps / plan.batches)
            report.total_steps = agenda.goal[0] if agenda else 0
            return pb.StatusReply(
                epoch=queue.step // plan.epoch_steps,
                step=queue.step,
                report=report,
                trainers=self.monitor.trainers(now),
            )

    def take_points(self) -> list[Point]:
        with self._watcher.changed:
            if not (queue := self.queue) or not (agenda := self.roster.agenda):
                return []
            standing, now = queue.held and not queue.busy, time.monotonic()
            return self.monitor.take_points(
                queue.step, agenda.goal[0], self.hooks, now, standing=standing
            )

    def global_zero(self, *, joined_only: bool = False) -> str:
        with self._watcher.changed:
            return self.roster.global_zero(self._watcher.view.members, joined_only=joined_only)

    def install(self, generation: int, queue: Queue | None) -> None:
        with self._watcher.changed:
            self.generation, self.queue = generation, queue
            self.sealed, self._calls, self._kept, self.full = None, None, -1, ""
            self.monitor.restart(queue.step if queue else 0, time.monotonic())
            self._watcher.changed.notify_all()

    def note_kept(self) -> None:
        with self._watcher.changed:
            self._kept = self.hooks.serial
            self._watcher.changed.notify_all()

    def due(self) -> job_pb2.Hook.ValueType:
        self.roster.follow(self.global_zero())
        agenda, queue = self.roster.agenda, self.queue
        return agenda.due(self.hooks, queue.step) if agenda and queue else job_pb2.NO_HOOK

    @property
    def keep_due(self) -> bool:
        # Training goes on only once it is kept, so a later step tells a new master that it was.
        hooks, queue = self.hooks, self.queue
        wanted = bool(hooks.keep or hooks.drop) and self._kept != hooks.serial
        return wanted and queue is not None and queue.step == hooks.step

    @property
    def rewind_due(self) -> bool:
        origin = self.roster.origin()
        return bool(origin and self.manifest and origin != self.manifest.origin)

    def calls(self) -> Calls | None:
        """Those that are due now."""
        hook, ledger = self.due(), self.sealed
        if not hook or not ledger or self.keep_due:
            return None
        known = self._calls.call if self._calls else pb.Call()
        if (known.serial, known.hook, known.step) != (self.hooks.serial, hook, ledger.steps):
            call = pb.Call(
                generation=self.generation,
                serial=self.hooks.serial,
                hook=hook,
                step=ledger.steps,
                ledger=ledger,
            )
            call.ledger.ClearField("skips")
            self._calls = Calls(call, self.hooks.validation_tasks, time.monotonic())
        return self._calls

    def gone(self) -> list[str]:
        """The trainers that joined and whose lease has ended."""
        return [t for t in self.roster.joined if t not in self._watcher.view.members]

    def bury(self, trainer: str, staged: Collection[int] | None) -> bool:
        """Forget a dead trainer, and say whether it had work.

        `staged` is None if the ledgers could not be read.
        """
        self.roster.joined.pop(trainer, None)
        self.monitor.forget(trainer)
        queue, calls = self.queue, self.calls()
        batch = queue.suspect(trainer, staged) if queue and staged is not None else None
        if busy := bool(queue and trainer in queue.busy):
            log.warning("%s is gone; its tasks go back to the queue", trainer)
        call = calls.held_by(trainer) if calls else None
        if calls and call:
            what = "validation" if call[1] is not None else hook_name(calls.call.hook)
            log.warning("%s is gone; another trainer takes over its %s", trainer, what)
            self._count_death(call, what, "that code")
        elif batch:
            self._count_death(batch, f"the batch of {self._name(batch)}", "those records")
        self._release(trainer)
        return busy or bool(call)

    def give_up_on(self, trainer: str, staged: Collection[int] | None) -> str:
        """Release a stalled trainer's tasks, and return what it is stuck in."""
        assert self.queue
        batch = self.queue.suspect(trainer, staged or ())
        self.queue.release(trainer)
        where = f" in the batch of {self._name(batch)}" if batch else ""
        log.warning("%s makes no progress%s; its tasks go back to the queue", trainer, where)
        return f"a trainer that makes progress: {trainer} makes none{where}"

    def chase_calls(self, patience: float) -> str:
        """Give overdue validation to others, and return what the barrier has long waited for."""
        calls, now, waiting = self.calls(), time.monotonic(), ""
        if not calls:
            return ""
        for trainer, task in calls.overdue(now, patience).items():
            if task is None:
                waiting = f"{hook_name(calls.call.hook)} to return in {trainer}"
            else:
                waiting = f"a trainer that makes progress: {trainer} makes none in validation"
                self._release(trainer)
        if calls.unclaimed(now, patience):
            self.roster.demote(self.global_zero())
            self._watcher.changed.notify_all()
        return waiting

    def _hear(self, request: pb.NextRequest) -> None:
        trainer, last, now = request.trainer, request.last, time.monotonic()
        if self.queue:
            # A report from another generation tells of work that has been rolled back.
            current = (last.generation, last.term) == (self.generation, self._term)
            self.queue.report(trainer, last if current else None, request.done, now)
            self.monitor.hear(trainer, request.timing, request.metrics if current else {}, now)
            if request.halt and current and last.barrier == self.barrier:
                self.halted = True
                self.queue.halt()
        self.bad_records_reported |= request.bad_records
        calls = self.calls()
        if request.HasField("failure"):
            failure, call = request.failure, calls and calls.held_by(trainer)
            staying = {member.id for member in self._watcher.view.staying(TRAINER)}
            alone = request.leave and not (staying & self.roster.joined.keys()) - {trainer}
            tried = BatchId.of(failure.batch) if failure.HasField("batch") else call
            if (tried and self._count_try(tried)) or failure.final or alone:
                self.failure = self.failure or failure.message
        if calls:
            calls.report(trainer, request.answer if request.HasField("answer") else None, now)
            if calls.result_bytes > MOST_RESULT_BYTES:
                self.failure = self.failure or TOO_MANY_RESULT_BYTES

    def _is_routine(self, request: pb.NextRequest) -> bool:
        """Whether a report that leaves its trainer no work leaves none to anyone else either.

        To wake all who wait for each such report would make a barrier's cost cubic in the trainers.
        """
        queue, news = self.queue, request.halt or request.bad_records or request.HasField("answer")
        alike = request.generation == self.generation and self.roster.max_staleness is None
        return bool(queue and queue.busy and alike and not news)

    def _take(self, request: pb.NextRequest) -> pb.Grant | pb.Call | None:
        trainer, queue, roster = request.trainer, self.queue, self.roster
        usable = request.generation == self.generation and trainer in roster.joined
        if not (queue and usable) or self.failure or self.closed or self.rewind_due:
            return None
        now = time.monotonic()
        if calls := self.calls():
            zero = trainer == self.global_zero()
            return calls.take(trainer, zero, now) if roster.agrees(trainer) else None
        assert roster.agenda
        queue.limit = queue.step if self.keep_due else roster.agenda.limit(self.hooks, queue.step)
        queue.max_staleness = roster.max_staleness
        queue.held |= self.halted or bool(self.full) or queue.limit <= queue.step
        if grant := queue.take(trainer, now):
            self.sealed = None
        return grant

    def _release(self, trainer: str) -> None:
        if self.queue:
            self.queue.release(trainer)
        if self._calls:
            self._calls.report(trainer, None, time.monotonic())
        self._watcher.changed.notify_all()

    def _count_death(self, work: Hashable, what: str, suspect: str) -> None:
        if self._count_try(work):
            self.failure = self.failure or (
                f"Trainers died {MOST_TRIES} times while running {what}. Look at {suspect}, and at "
                "the trainers' memory."
            )

    def _count_try(self, work: Hashable) -> bool:
        """Whether that was its last."""
        self._tries[work] += 1
        return self._tries[work] >= MOST_TRIES

    def _name(self, batch: BatchId) -> str:
        assert self.queue
        return self.catalog.name(self.queue.plan.batch_records(batch))


def _check_origin(jobs: str, ours: str) -> None:
    if jobs and ours and jobs != ours:
        raise JobMismatchError(
            f"The job's trainers have ckpt_path={jobs!r}, and this one has {ours!r}. Give them all "
            "the same."
        )
