"""The state of a job's training in one master's term. Pure: time is an argument.

Only these methods change it. The service calls them for trainers, and the supervisor with what the
shards say. Both hold the watcher's condition meanwhile.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from google.protobuf.message import Message

from shoal.data.catalog import Catalog
from shoal.data.plan import BatchId, Plan, current_plan
from shoal.errors import ShoalError
from shoal.job.agenda import (
    ENDLESS,
    MOST_RESULT_BYTES,
    TOO_MANY_RESULT_BYTES,
    Agenda,
    hook_name,
    hooks_wanted,
)
from shoal.job.spec import changes
from shoal.master.blame import MOST_TRIES, Blame, News, Work
from shoal.master.decisions import Situation, common_ledger
from shoal.master.hooks import HookCalls
from shoal.master.queues.async_queue import AsyncQueue
from shoal.master.queues.base import Queue
from shoal.master.queues.sync_queue import SyncQueue
from shoal.master.reporting.monitor import Monitor, Point
from shoal.master.roster import Roster
from shoal.master.skips import check_skips
from shoal.master.stream.supply import Supply
from shoal.proto import master_pb2 as pb
from shoal.proto.job_pb2 import NO_HOOK, Goal, Hook, Hooks, Job, Ledger, Manifest, Report, Segment
from shoal.proto.pserver_pb2 import LedgerReply

Assignment = pb.Grant | pb.Call | Segment  # the last is a draft to vet

_RETURNED = "its tasks go back to the queue"


@dataclass(slots=True)
class _Loaded:
    """What holds for as long as the master knows what one generation's shards have."""

    generation: int
    barrier: int
    plan: Plan
    catalog: Catalog
    queue: Queue
    hooks: Hooks
    halted: bool  # a shard has a request that only a barrier can answer
    sealed: Ledger | None = None  # the shards' common one, from a seal until training goes on
    full: str = ""  # why a shard can take no more, so that the job must be saved and fail
    kept: int = -1  # the serial of the last hooks whose checkpoint has been kept
    calls: HookCalls | None = None

    def halt(self) -> None:
        self.halted = True
        self.queue.halt()


@dataclass
class Reclaimed:
    warnings: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)  # the dead trainers that had work
    hold_up: str = ""  # what the job has waited for


class Training:
    def __init__(
        self, job: Job, roster: Roster, manifest: Manifest, patience: float, storage_timeout: float
    ) -> None:
        """A trainer that is silent for `patience` seconds has stalled."""
        self.roster, self._term, self._dir, self._manifest = roster, job.term, job.dir, manifest
        plan, self._run = Plan(manifest.spec, manifest.plan), f"{job.id}/{job.run}"
        self.sync, self._epoch_steps = plan.sync, 0 if manifest.stream else plan.epoch_steps
        self.supply = Supply()  # it stays empty unless the data is a stream
        self._agenda: Agenda | None = None  # once a trainer has been welcomed
        self._max_bad_records = 0
        self._max_staleness: int | None = None
        self._loaded: _Loaded | None = None
        self._monitor = Monitor()
        self._patience, self._blame = patience, Blame(roster, patience, storage_timeout)
        self._last_terms_goal = job.goal.step, job.goal.limit
        self._bad_records_reported = False
        self.in_script = False  # so that another fit may follow

    # What trainers ask.

    def welcome(self, request: pb.JoinRequest) -> pb.JoinReply:
        """Where trainers' limits disagree, the job goes as far as any of them asks."""
        limits, manifest = request.limits, self._manifest
        asked, self.supply.limits = Agenda.of(limits, self._epoch_steps, self._run), limits
        inherited = self._last_terms_goal if self.roster.continues(request.trainer) else (0, "")
        self._agenda = (self._agenda or asked).widened(asked, inherited)
        self._max_bad_records = max(self._max_bad_records, limits.max_bad_records)
        if limits.HasField("max_staleness"):
            self._max_staleness = limits.max_staleness
        manifest.embeddings[:] = request.embeddings
        self.in_script |= request.in_script
        changed = changes(manifest.spec, request.spec)
        manifest.spec.CopyFrom(self.roster.spec or request.spec)
        return pb.JoinReply(
            plan=manifest.plan, files=manifest.files, dir=self._dir, changes=changed
        )

    def knows(self, trainer: str) -> bool:
        joined = self._agenda is not None and self.roster.limits_of(trainer) is not None
        return joined and not self.roster.is_dismissed(trainer)

    def hear(self, request: pb.NextRequest, now: float) -> bool:
        """Take in a trainer's report, and say whether it wants work."""
        trainer, last, calls = request.trainer, request.last, self._calls(now)
        if loaded := self._loaded:
            # A report from another generation tells of work that has been rolled back.
            current = (last.generation, last.term) == (loaded.generation, self._term)
            loaded.queue.report(trainer, last if current else None, request.done, now)
            metrics = request.metrics if current else {}
            self._monitor.hear(trainer, request.timing, metrics, now, request.lane)
            if request.halt and current and last.barrier == loaded.barrier:
                loaded.halt()
            if current and request.done == last.stop and request.HasField("schedule"):
                self._manifest.schedule.CopyFrom(request.schedule)
        self._bad_records_reported |= request.bad_records
        if request.verdicts:
            self.supply.hear(request.verdicts)
        self._blame.hear(request, calls.held_by(trainer) if calls else None, self.position, now)
        if calls:
            calls.report(trainer, request.answer if request.HasField("answer") else None, now)
            if calls.result_bytes > MOST_RESULT_BYTES:
                self._blame.fail(TOO_MANY_RESULT_BYTES)
        if done := request.HasField("failure") or request.leave:
            self._release(trainer, now)
        if loaded and self.failure:
            loaded.queue.halt()
        return not done

    def is_routine(self, request: pb.NextRequest) -> bool:
        """Whether a report that leaves its trainer no work leaves none to anyone else either."""
        loaded = self._loaded
        news = request.halt or request.bad_records or request.HasField("answer") or request.verdicts
        if not loaded or news or self._max_staleness is not None:
            return False
        return request.generation == loaded.generation and bool(loaded.queue.busy)

    def take(self, request: pb.NextRequest, now: float) -> Assignment | None:
        """Work for a trainer that has nothing in hand."""
        trainer, loaded = request.trainer, self._loaded
        if not loaded or request.generation != loaded.generation:
            return None
        limits = self.roster.limits_of(trainer)
        if not limits or not self._agenda or self.failure or self.wanted_origin():
            return None
        if self._must_wait(trainer, calls := self._calls(now), now):
            self._release(trainer, now)
            return None
        if calls:
            zero = trainer == self.roster.global_zero()
            agrees = hooks_wanted(limits) == self._agenda.wanted
            return calls.take(trainer, zero, now) if agrees else None
        if self._starves():
            return self.supply.hand_out(trainer, now, self._patience, self.roster.is_in)
        queue, step = loaded.queue, loaded.queue.step
        limit = step if self._keep_due() else self._agenda.limit(loaded.hooks, step)
        queue.bound(limit, self._max_staleness)
        if loaded.halted or loaded.full or limit <= step:
            queue.hold(True)
        if grant := queue.take(trainer, now):
            loaded.sealed = None
            self.roster.note_work()
            self._blame.add_doubts(grant, trainer, now)
        return grant

    def reply(self, request: pb.NextRequest, work: Assignment | None) -> pb.NextReply:
        zero = request.trainer == self.roster.global_zero()
        reply = pb.NextReply(step=self.step, total_steps=self._total_steps, global_zero=zero)
        if self._starves() and (loaded := self._loaded):
            reply.waits = self.supply.report_at(loaded.hooks.segment, self.step).waits
        if isinstance(work, Segment):
            reply.draft.CopyFrom(work)
        elif work and (loaded := self._loaded):
            work.generation, work.term, work.barrier = loaded.generation, self._term, loaded.barrier
            carrier: Message = reply.call if isinstance(work, pb.Call) else reply.grant
            carrier.CopyFrom(work)
            reply.stopped = bool(self._agenda and self._agenda.is_stopped(loaded.hooks))
            if self._manifest.schedule.step:
                reply.schedule.CopyFrom(self._manifest.schedule)
            if self._manifest.HasField("frozen"):
                reply.frozen.CopyFrom(self._manifest.frozen)
            if not request.HasField("serial") or request.serial != loaded.hooks.serial:
                reply.hooks.CopyFrom(loaded.hooks)
        return reply

    # What the shards say.

    def load(self, generation: int, barrier: int, ledgers: Sequence[Ledger], now: float) -> None:
        """Go on from these ledgers, which must have the same hooks."""
        self._loaded = self._from_ledgers(generation, barrier, ledgers)
        self._monitor.restart(self.step, now)

    def unload(self) -> None:
        """Grant nothing until the shards have been asked anew what they have."""
        self._loaded = None
        self._monitor.restart(0, 0.0)

    def roll_back(self, to: Manifest) -> None:
        self.unload()
        self._blame.roll_back()
        self._manifest.schedule.CopyFrom(to.schedule)
        if to.HasField("frozen"):
            self._manifest.frozen.CopyFrom(to.frozen)

    def observe(self, ledgers: Sequence[Ledger]) -> None:
        """Raises ShoalError if an optimizer has raised, or there are too many skips."""
        loaded = self._require_loaded()
        loaded.queue.observe(ledgers)
        if _has_request(ledgers):
            loaded.halt()
        self._check_sound(ledgers)

    def hooks_to_seal(self, now: float) -> Hooks:
        """The hooks' state, with what the hook that has just returned has decided, or a new segment."""
        calls, loaded = self._calls(now), self._require_loaded()
        if calls and calls.answer and self._agenda:
            return self._agenda.after_hook(loaded.hooks, calls.answer)
        # Only on shards that are known to have applied the last one's last step.
        if loaded.sealed and (segment := self._next_segment()) and self._agenda:
            return self._agenda.after_opening(loaded.hooks, segment)
        return loaded.hooks

    def note_seal(self, barrier: int, replies: Sequence[LedgerReply]) -> Hooks | None:
        """If trainers' requests have come meanwhile, this returns the hooks to seal with instead."""
        loaded, ledgers = self._require_loaded(), [reply.ledger for reply in replies]
        self._check_sound(ledgers)
        common, asks = common_ledger(ledgers), _has_request(ledgers)
        if common and asks and self._agenda:
            return self._agenda.after_requests(common)
        if ledgers[0].hooks.segment.number != loaded.hooks.segment.number:
            loaded = self._loaded = self._from_ledgers(loaded.generation, barrier, ledgers)
            loaded.queue.hold(True)
        loaded.queue.observe(ledgers)
        loaded.barrier, loaded.hooks, loaded.halted = barrier, ledgers[0].hooks, asks
        loaded.sealed = common
        loaded.full = next((reply.full for reply in replies if reply.full), "")
        return None

    # What the supervisor does.

    def assess(self, cluster: Situation, now: float) -> Situation:
        """Add what is known here to what the store says."""
        loaded, calls, agenda = self._loaded, self._calls(now), self._agenda
        known = replace(cluster, rewind_due=bool(self.wanted_origin()), failed=bool(self.failure))
        if not loaded:
            return known
        queue, halted = loaded.queue, bool(agenda) and loaded.halted
        opens = self._next_segment() is not None
        absent = self.roster.gone() or queue.stalled(now, self._patience)
        return replace(
            known,
            loaded=True,
            ledgers_due=bool(absent) or self._bad_records_reported,
            keep_due=self._keep_due(),
            hooks_due=halted or opens or bool(self._due()),
            sealed=loaded.sealed is not None and not halted,
            answered=bool(calls and calls.answer) or (opens and loaded.sealed is not None),
            done=bool(agenda and not halted and agenda.done(loaded.hooks, queue.step)),
            full=bool(loaded.full),
            busy=bool(queue.busy),
            level=queue.level,
        )

    def meet_supply(self, now: float) -> bool:
        """Take in what a stream's intake says, and tell it what is needed. True if that is news."""
        supply, before = self.supply, (self.supply.needed, self.supply.starved_since)
        if supply.failure:
            self._blame.fail(supply.failure)
        if supply.idle_at is not None and self._agenda:
            self._agenda = replace(self._agenda, idle_at=supply.idle_at)
        if self._loaded:
            supply.needed = self._loaded.hooks.segment.number + 1
        supply.starved_since = (supply.starved_since or now) if self._starves() else None
        return before != (supply.needed, supply.starved_since)

    def hold(self, held: bool) -> bool:
        """Begin or end a barrier, and say whether that is a change."""
        return self._loaded is not None and self._loaded.queue.hold(held)

    def begin_reclaim(self) -> list[str]:
        """The trainers that were dead before the ledgers are read, so that those show their last."""
        self._bad_records_reported = False
        return self.roster.gone()

    def reclaim(self, gone: Sequence[str], staged: Collection[int] | None, now: float) -> Reclaimed:
        """Give dead and stalled trainers' work to others. `staged` is None if no ledger was read."""
        queue, reclaimed = self._require_loaded().queue, Reclaimed()
        for trainer in gone:
            if warning := self._bury(trainer, staged, now):
                reclaimed.warnings.append(f"{trainer} is gone; {warning}")
                reclaimed.lost.append(trainer)
        for trainer in queue.stalled(now, self._patience):
            batch = queue.suspect(trainer, staged or ())
            queue.release(trainer)
            where = f" in the batch of {self._name(batch)}" if batch else ""
            reclaimed.warnings.append(f"{trainer} makes no progress{where}; {_RETURNED}")
            reclaimed.hold_up = reclaimed.hold_up or _stuck(trainer, where)
        return reclaimed

    def chase_calls(self, now: float) -> str | None:
        """Give overdue calls to others. Return what the barrier waits for, or None if all is well."""
        if not (calls := self._calls(now)):
            return None
        waiting = None
        for trainer, task in calls.overdue(now, self._patience).items():
            if task is None:
                waiting = f"{hook_name(calls.call.hook)} to return in {trainer}"
            else:
                waiting = _stuck(trainer, " in validation")
                self._release(trainer, now)
        if calls.unclaimed(now, self._patience):
            demoted = self.roster.demote_global_zero()
            return waiting or (
                "" if demoted else f"global zero, {self.roster.global_zero()}, to reach fit()"
            )
        return waiting

    def take_news(self) -> News:
        news = self._blame.take_news()
        news.hold_up = news.hold_up or (self.supply.hold_up if self._starves() else "")
        return news

    def note_kept(self) -> None:
        loaded = self._require_loaded()
        loaded.kept = loaded.hooks.serial

    def note_rewound(self, origin: str) -> None:
        self._manifest.origin = origin

    def take_points(self, now: float) -> list[Point]:
        if not (loaded := self._loaded) or not self._agenda:
            return []
        standing, total = loaded.queue.held and not loaded.queue.busy, self._last_step
        return self._monitor.take_points(self.step, total, loaded.hooks, now, standing=standing)

    # What anyone may read.

    @property
    def step(self) -> int:
        return self._loaded.queue.step if self._loaded else 0

    @property
    def position(self) -> tuple[int, int] | None:
        """It changes whenever the job gets further."""
        return (self.step, self._loaded.hooks.serial) if self._loaded else None

    @property
    def failure(self) -> str:
        """Why the job must fail, if it must."""
        return self._blame.verdict

    @property
    def goal(self) -> Goal | None:
        return Goal(step=self._last_step, limit=self._agenda.goal[1]) if self._agenda else None

    @property
    def full(self) -> str:
        return self._require_loaded().full

    @property
    def has_hooks(self) -> bool:
        return bool(self._agenda and self._agenda.wanted)

    def wanted_origin(self) -> str:
        """The ckpt_path that the job has yet to go back to, if any."""
        origin = self.roster.origin()
        return origin if origin != self._manifest.origin else ""

    def end_reason(self, ledger: Ledger) -> str:
        """Why the job is done at this ledger, or ""."""
        agenda, at = self._agenda, (ledger.hooks, ledger.steps)
        return agenda.end(*at) if agenda and agenda.done(*at) else ""

    def manifest(self) -> Manifest:
        """A copy of what all of the job's checkpoints have in common."""
        copy = Manifest()
        copy.CopyFrom(self._manifest)
        return copy

    def report(self, now: float) -> Report | None:
        if not (loaded := self._loaded):
            return None
        report = self._monitor.report(now, loaded.plan.epoch_steps / loaded.plan.batches)
        report.total_steps = self._total_steps
        report.MergeFrom(self.stream_report(loaded.hooks, self.step))
        return report

    def stream_report(self, hooks: Hooks, step: int) -> Report:
        """It is empty unless the data is a stream."""
        stream = self.supply.report_at(hooks.segment, step) if self._manifest.stream else None
        return Report(stream=stream)

    def status(self, now: float) -> pb.StatusReply:
        if not (report := self.report(now)):
            return pb.StatusReply()
        epoch, trainers = (
            self._require_loaded().plan.place(self.step)[0],
            self._monitor.trainers(now),
        )
        return pb.StatusReply(epoch=epoch, step=self.step, report=report, trainers=trainers)

    @property
    def _last_step(self) -> int:
        return self._agenda.goal[0] if self._agenda else 0

    @property
    def _total_steps(self) -> int:
        """0 if that is not known."""
        return self._last_step % ENDLESS

    def _from_ledgers(self, generation: int, barrier: int, ledgers: Sequence[Ledger]) -> _Loaded:
        manifest, hooks = self._manifest, ledgers[0].hooks
        plan = current_plan(manifest.spec, manifest.plan, hooks)
        catalog = Catalog.of(manifest.spec.data, manifest.files)
        catalog = Catalog.of_segment(hooks.segment) if manifest.stream else catalog
        queue = (SyncQueue if self.sync else AsyncQueue)(plan, ledgers)
        return _Loaded(generation, barrier, plan, catalog, queue, hooks, _has_request(ledgers))

    def _starves(self) -> bool:
        loaded, agenda = self._loaded, self._agenda
        return bool(loaded and agenda and agenda.starves(loaded.hooks, self.step))

    def _next_segment(self) -> Segment | None:
        """If it is time to open it."""
        loaded = self._require_loaded()
        if not self._starves() or loaded.halted or loaded.full or self._keep_due() or self.failure:
            return None
        return self.supply.after(loaded.hooks.segment)

    def _require_loaded(self) -> _Loaded:
        assert self._loaded
        return self._loaded

    def _due(self) -> Hook.ValueType:
        """The job has the validation and hooks of the trainer that would run them."""
        if not self._agenda or not self._loaded:
            return NO_HOOK
        limits = self.roster.limits_of(self.roster.global_zero())
        if limits and hooks_wanted(limits) != self._agenda.wanted:
            self._agenda = replace(self._agenda, wanted=hooks_wanted(limits))
        return self._agenda.due(self._loaded.hooks, self.step)

    def _keep_due(self) -> bool:
        # Training goes on only once it is kept, so a later step tells a new master that it was.
        loaded = self._require_loaded()
        wanted = bool(loaded.hooks.keep or loaded.hooks.drop) and loaded.kept != loaded.hooks.serial
        return wanted and self.step == loaded.hooks.step

    def _calls(self, now: float) -> HookCalls | None:
        """Those that are due now."""
        hook, loaded = self._due(), self._loaded
        if not hook or not loaded or not loaded.sealed or self._keep_due():
            return None
        if not (loaded.calls and loaded.calls.is_for(hook, loaded.hooks, loaded.sealed)):
            loaded.calls = HookCalls(loaded.generation, hook, loaded.hooks, loaded.sealed, now)
        return loaded.calls

    def _bury(self, trainer: str, staged: Collection[int] | None, now: float) -> str:
        """Forget a dead trainer, and say what becomes of its work, if it had any."""
        self.roster.remove(trainer)
        self._monitor.forget(trainer)
        queue, calls = self._require_loaded().queue, self._calls(now)
        outcome = _RETURNED if trainer in queue.busy else ""
        if calls and (call := calls.held_by(trainer)):
            what = "validation" if call[1] is not None else hook_name(calls.call.hook)
            outcome = f"another trainer takes over its {what}"
            self._count_death(call, trainer, what, "that code", now)
        elif staged is not None and (batch := queue.suspect(trainer, staged)):
            what = f"the batch of {self._name(batch)}"
            self._count_death(batch, trainer, what, "those records", now)
        self._blame.forget(trainer)
        self._release(trainer, now)
        return outcome

    def _release(self, trainer: str, now: float) -> None:
        if loaded := self._loaded:
            loaded.queue.release(trainer)
            if loaded.calls:
                loaded.calls.report(trainer, None, now)

    def _count_death(self, work: Work, trainer: str, what: str, suspect: str, now: float) -> None:
        if self._blame.count_try(work, trainer, "it died", now):
            self._blame.fail(
                f"Trainers died {MOST_TRIES} times while running {what}. Look at {suspect}, and at "
                "the trainers' memory."
            )

    def _must_wait(self, trainer: str, calls: HookCalls | None, now: float) -> bool:
        """Whether the trainer has to stand aside, while another tries what has failed."""
        work, queue = self._blame.on_trial, self._require_loaded().queue
        if isinstance(work, BatchId):
            due = not calls and not queue.has_applied(work)
            queue.urgent = work if due else None
        else:
            due = bool(work and calls and work[0] == calls.call.serial)
        return due and self._blame.must_wait(trainer, now)

    def _check_sound(self, ledgers: Sequence[Ledger]) -> None:
        if broken := next((ledger.broken for ledger in ledgers if ledger.broken), ""):
            raise ShoalError(broken)
        if self._agenda:
            ledger = max(ledgers, key=lambda ledger: ledger.diverged)
            catalog = self._require_loaded().catalog
            check_skips(ledger, catalog, self._max_bad_records, self._last_step)

    def _name(self, batch: BatchId) -> str:
        loaded = self._require_loaded()
        return loaded.catalog.name(loaded.plan.batch_records(batch))


def _has_request(ledgers: Sequence[Ledger]) -> bool:
    return any(ledger.stop or ledger.save for ledger in ledgers)


def _stuck(trainer: str, where: str) -> str:
    return f"a trainer that makes progress: {trainer} makes none{where}"
