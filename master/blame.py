"""Whether a failure is the work's, its trainer's or the storage's. Pure: time is an argument.

Work that has failed goes to a *witness*, a trainer that has not failed it. Meanwhile the others get
nothing. One that came later is a witness only if there is no other, since it may have taken the
failed one's place on its machine.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from shoal.data.plan import BatchId
from shoal.errors import ShoalError
from shoal.master.roster import Roster
from shoal.process.outages import Outage, waiting_for_storage
from shoal.proto import master_pb2 as pb

# A batch, or a call: the serial of the hooks' state, and its task of validation if it is one.
Work = BatchId | tuple[int, int | None]

# Work fails the job once it has raised, or its trainer has died in it, this many times.
MOST_TRIES = 4
# A trainer is put out once this much of the work that it failed has been done by others.
MOST_FAULTS = 3
_MOST_CASES = 256


@dataclass
class _Case:
    there: set[str]  # the trainers at its first failure
    tries: int = 0
    failed: dict[str, str] = field(default_factory=dict)  # what each trainer has said
    doubted: bool = False  # some trainer has found it not finite
    confirmed: bool = False  # and a witness too


@dataclass
class News:
    put_out: dict[str, str] = field(default_factory=dict)  # who, in words, and why
    hold_up: str = ""  # what the job waits for


class Blame:
    def __init__(self, roster: Roster, patience: float, storage_timeout: float) -> None:
        self._roster, self._patience = roster, patience
        self._cases: dict[Work, _Case] = {}
        self._heard: dict[str, float] = {}  # when each trainer last asked for work
        self._without_storage: set[str] = set()
        self._faults: Counter[str] = Counter()
        self._outage, self._outage_at = Outage(storage_timeout), object()
        self._news = News()
        self.on_trial: Work | None = None  # the last to fail
        self.verdict = ""  # why the job must fail

    def hear(
        self, request: pb.NextRequest, call: Work | None, position: object, now: float
    ) -> None:
        """`call` is the one that the trainer held. `position` changes as the job gets further."""
        trainer, failure = request.trainer, request.failure
        if failure.kind == pb.Failure.STORAGE:
            self._without_storage.add(trainer)
        elif request.HasField("last") or request.HasField("answer"):
            self._without_storage.discard(trainer)
        self._heard[trainer] = now
        if self._cases:
            self._hear_results(request, call)
        if not request.HasField("failure"):
            return
        work = BatchId.of(failure.batch) if failure.HasField("batch") else call
        if failure.kind == pb.Failure.STORAGE:
            self._hear_outage(failure.message, position, now)
        elif failure.kind == pb.Failure.NOT_FINITE and work:
            self._open(work, trainer, failure.message, now).doubted = True
        elif (
            (work and self.count_try(work, trainer, failure.message, now))
            or failure.kind == pb.Failure.FINAL
            or (request.leave and self._roster.is_alone(trainer))
        ):
            self.fail(failure.message)

    def count_try(self, work: Work, trainer: str, why: str, now: float) -> bool:
        """Whether the work is to blame by now."""
        case = self._open(work, trainer, why, now)
        case.tries += 1
        settled = len(case.failed) >= MOST_TRIES or not self._witnesses(case, now)
        return case.tries >= MOST_TRIES and settled

    def fail(self, reason: str) -> None:
        self.verdict = self.verdict or reason

    def must_wait(self, trainer: str, now: float) -> bool:
        """Whether it has to leave the work that is on trial to a witness."""
        self._heard[trainer] = now
        if not self.on_trial or not (case := self._cases.get(self.on_trial)) or case.confirmed:
            return False
        witnesses = self._witnesses(case, now)
        return bool(witnesses - self._without_storage) and trainer not in witnesses

    def add_doubts(self, grant: pb.Grant, trainer: str, now: float) -> None:
        grant.alone = all(other == trainer for other in self._roster.expected())
        for work, case in self._cases.items():
            if case.doubted and isinstance(work, BatchId) and work.task in grant.tasks:
                witnesses = self._witnesses(case, now)
                if case.confirmed or trainer in witnesses or not witnesses:
                    grant.doubted.append(work.message())

    def roll_back(self) -> None:
        """The same batches will meet other weights."""
        self.on_trial = None
        for case in self._cases.values():
            case.doubted = case.confirmed = False

    def forget(self, trainer: str) -> None:
        self._heard.pop(trainer, None)
        self._without_storage.discard(trainer)
        del self._faults[trainer]

    def take_news(self) -> News:
        news, self._news = self._news, News()
        return news

    def _open(self, work: Work, trainer: str, why: str, now: float) -> _Case:
        # One that is still starting gets as long to turn up as a stalled one would.
        self._heard = dict.fromkeys(self._roster.expected(), now) | self._heard
        if not (case := self._cases.get(work)):
            case = self._cases[work] = _Case(set(self._roster.expected()))
            if len(self._cases) > _MOST_CASES:
                del self._cases[next(iter(self._cases))]
        case.failed[trainer], self.on_trial = why.partition("\n")[0], work
        return case

    def _witnesses(self, case: _Case, now: float) -> set[str]:
        others = set(self._roster.expected()) - case.failed.keys()
        awake = {t for t in others if now < self._heard.get(t, -math.inf) + self._patience}
        return (awake & case.there) or awake

    def _hear_results(self, request: pb.NextRequest, call: Work | None) -> None:
        trainer = request.trainer
        for batch in map(BatchId.of, request.not_finite):
            if batch in self._cases:
                self._cases[batch].confirmed = True
        for work, case in list(self._cases.items()):
            answered = work == call and request.HasField("answer")
            done = _has_run(request, work) if isinstance(work, BatchId) else answered
            if done and not case.confirmed:
                del self._cases[work]
                # If it has failed here too, the fault was one that passes.
                for other, why in case.failed.items() if trainer not in case.failed else ():
                    self._count_fault(other, why)

    def _count_fault(self, trainer: str, why: str) -> None:
        if trainer not in self._roster.live():
            return
        self._faults[trainer] += 1
        if self._faults[trainer] >= MOST_FAULTS:
            who = self._roster.describe(trainer)
            self._news.put_out[who] = text = (
                f"{who} is put out of the job: {MOST_FAULTS} times it failed where another trainer "
                f"did not. Look at its machine. The last time: {why}"
            )
            self._roster.dismiss(trainer, text)

    def _hear_outage(self, error: str, position: object, now: float) -> None:
        if position != self._outage_at:
            self._outage.end()
            self._outage_at = position
        self._news.hold_up = waiting_for_storage(error)
        try:
            self._outage.check(error, now)
        except ShoalError as too_long:
            self.fail(str(too_long))


def _has_run(request: pb.NextRequest, batch: BatchId) -> bool:
    """A sync step may be incomplete, but a trainer runs its tasks in order."""
    last, failed = request.last, request.failure.batch
    if batch.epoch != last.epoch or batch.task not in last.tasks or batch.index < last.start:
        return False
    earlier = (batch.index, batch.task) < (failed.index, failed.task)
    return batch.index < request.done or (earlier and request.failure.HasField("batch"))
