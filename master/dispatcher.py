"""The trainers of one master's term: who has joined, what each gets to run, and what went wrong."""

import logging
import time
from collections import Counter
from collections.abc import Collection

from shoal.cluster.limits import goal
from shoal.cluster.spec import check_same
from shoal.cluster.view import TRAINER
from shoal.cluster.watcher import Watcher
from shoal.data.catalog import Catalog
from shoal.data.plan import BatchId, Plan
from shoal.errors import JobMismatchError
from shoal.master.queue import Queue
from shoal.proto import job_pb2
from shoal.proto import master_pb2 as pb

log = logging.getLogger("shoal")

POLL_SECONDS = 2.0
# A batch fails the job once it has raised, or its trainer has died in it, this many times.
MOST_TRIES = 4


class Dispatcher:
    """Request threads and the supervisor share this, under the watcher's condition."""

    def __init__(
        self, watcher: Watcher, job_dir: str, term: int, spec: job_pb2.Spec | None
    ) -> None:
        self._watcher, self._dir = watcher, job_dir
        self._term = term
        self.closed = False
        self.spec = spec
        self.applicants: dict[str, pb.JoinRequest] = {}  # everyone whose spec is the job's
        self.initializer: tuple[str, str] | None = None  # a trainer, and the folder it is to fill
        self.manifest: job_pb2.Manifest | None = None  # once there is a plan
        self.generation = 0
        self.queue: Queue | None = None
        self.goal: tuple[int, str] | None = None
        self.max_bad_records = 0
        self.bad_records_reported = False
        self.failure = ""
        self._max_staleness: int | None = None
        self._tries: Counter[BatchId] = Counter()

    def join(self, request: pb.JoinRequest) -> pb.JoinReply:
        trainer = request.trainer
        with self._watcher.changed:
            try:
                check_same(self.spec or request.spec, request.spec)
            except JobMismatchError as error:
                return pb.JoinReply(refusal=str(error))
            self.spec, self.applicants[trainer] = self.spec or request.spec, request
            self._watcher.changed.notify_all()

            def asked() -> str:
                chosen, folder = self.initializer or ("", "")
                return folder if chosen == trainer and folder != request.initial_folder else ""

            self._watcher.wait_for(lambda: self.manifest or asked() or self.closed, POLL_SECONDS)
            if not self.manifest:
                return pb.JoinReply(initial_folder=asked())
            self._raise_limits(request.limits, self.manifest)
            return pb.JoinReply(plan=self.manifest.plan, files=self.manifest.files, dir=self._dir)

    def next(self, request: pb.NextRequest) -> pb.NextReply:
        trainer, changed = request.trainer, self._watcher.changed
        with changed:
            changed.notify_all()
            if trainer not in self.applicants or not self.goal:
                return pb.NextReply(join=True)
            self._hear(request)
            if request.leave or request.HasField("failure"):
                return pb.NextReply()
            deadline, waited = time.monotonic() + POLL_SECONDS, False
            while not (grant := self._take(request)):
                left = deadline - time.monotonic()
                if left <= 0 or self.closed or trainer not in self.applicants:
                    break
                waited = True
                changed.wait(left)
            if grant:
                grant.generation, grant.term, grant.waited = self.generation, self._term, waited
                if waited:
                    changed.notify_all()  # in sync mode, this may have dealt to the others too
            return pb.NextReply(
                grant=grant,
                step=self.queue.step if self.queue else 0,
                total_steps=self.goal[0],
                global_zero=trainer == self.global_zero(),
            )

    def global_zero(self) -> str:
        """The live trainer that joined first."""
        with self._watcher.changed:
            members = self._watcher.view.members
            return next((t for t in self.applicants if t in members and not members[t].leaving), "")

    def install(self, generation: int, queue: Queue | None) -> None:
        with self._watcher.changed:
            self.generation, self.queue = generation, queue
            self._apply_limits()
            self._watcher.changed.notify_all()

    def gone(self) -> list[str]:
        """The trainers that joined and whose lease has ended."""
        return [t for t in self.applicants if t not in self._watcher.view.members]

    def bury(self, trainer: str, staged: Collection[int] | None) -> None:
        """Forget a dead trainer. `staged` is None if the ledgers could not be read."""
        self.applicants.pop(trainer, None)
        if self.queue:
            batch = None if staged is None else self.queue.suspect(trainer, staged)
            if trainer in self.queue.busy:
                log.warning("%s is gone; its tasks go back to the queue", trainer)
            self.queue.release(trainer)
            if batch and self._count_try(batch):
                self.failure = self.failure or (
                    f"Trainers died {MOST_TRIES} times while running the batch of "
                    f"{self._name(batch)}. Look at those records, and at the trainers' memory."
                )

    def give_up_on(self, trainer: str, staged: Collection[int] | None) -> str:
        """Release a stalled trainer's tasks, and return what it is stuck in."""
        assert self.queue
        batch = self.queue.suspect(trainer, staged or ())
        self.queue.release(trainer)
        where = f" in the batch of {self._name(batch)}" if batch else ""
        log.warning("%s makes no progress%s; its tasks go back to the queue", trainer, where)
        return f"a trainer that makes progress: {trainer} makes none{where}"

    def _hear(self, request: pb.NextRequest) -> None:
        trainer, last = request.trainer, request.last
        if self.queue:
            # A report from another generation tells of work that has been rolled back.
            current = (last.generation, last.term) == (self.generation, self._term)
            self.queue.report(trainer, last if current else None, request.done, time.monotonic())
            if request.leave or request.HasField("failure"):
                self.queue.release(trainer)
        self.bad_records_reported |= request.bad_records
        if request.HasField("failure"):
            failure = request.failure
            staying = {member.id for member in self._watcher.view.staying(TRAINER)}
            alone = request.leave and not (staying & self.applicants.keys()) - {trainer}
            if self._count_try(BatchId.of(failure.batch)) or failure.final or alone:
                self.failure = self.failure or failure.message

    def _take(self, request: pb.NextRequest) -> pb.Grant | None:
        usable = request.generation == self.generation and request.trainer in self.applicants
        if self.queue and usable and not self.failure and not self.closed:
            return self.queue.take(request.trainer, time.monotonic())
        return None

    def _raise_limits(self, limits: pb.Limits, manifest: job_pb2.Manifest) -> None:
        """Where trainers disagree, the job goes as far as any of them asks."""
        wanted = goal(limits, Plan(manifest.spec, manifest.plan).epoch_steps)
        self.goal = max(self.goal or wanted, wanted)
        self.max_bad_records = max(self.max_bad_records, limits.max_bad_records)
        if limits.HasField("max_staleness"):
            self._max_staleness = limits.max_staleness
        self._apply_limits()
        self._watcher.changed.notify_all()

    def _apply_limits(self) -> None:
        if self.queue and self.goal:
            self.queue.limit, self.queue.max_staleness = self.goal[0], self._max_staleness

    def _count_try(self, batch: BatchId) -> bool:
        """Whether that was the batch's last."""
        self._tries[batch] += 1
        return self._tries[batch] >= MOST_TRIES

    def _name(self, batch: BatchId) -> str:
        assert self.manifest and self.queue
        return Catalog(self.manifest.files).name(self.queue.plan.batch_records(batch))
