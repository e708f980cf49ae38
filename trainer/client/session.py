"""A trainer's side of the protocol: it yields what is next, and a push returns its result.

Nothing is ever sent twice from here. When a call fails, the trainer tells the master how far it
got, and asks again; the ledgers make it harmless if a batch then runs twice.
"""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from shoal.cluster.net.rpc import CallError
from shoal.cluster.peers import Peers
from shoal.data.catalog import Catalog
from shoal.data.plan import BatchId, Plan
from shoal.errors import ShoalError
from shoal.files import location
from shoal.job.agenda import CALL_FIELDS, VALIDATION_HOOKS, answers
from shoal.job.stopping import StopRequest
from shoal.lane.headers import Exchange, Push
from shoal.lane.payload import Lent
from shoal.process.logs import log
from shoal.process.outages import Outage, waiting_for_storage
from shoal.process.waiting import wait_out
from shoal.proto import job_pb2
from shoal.proto.master_pb2 import Answer, Call, Failure, Grant, JoinRequest, NextReply, Verdict
from shoal.tensors.rows import Rows
from shoal.trainer.client.ending import Ending
from shoal.trainer.client.events import Event, Planned, Update
from shoal.trainer.client.handle import JobHandle
from shoal.trainer.client.master_link import MasterLink, WriteInitial
from shoal.trainer.client.shard_link import ShardLink
from shoal.trainer.client.stopwatch import Stopwatch
from shoal.trainer.failures import Kind

T = TypeVar("T")

_AFTER_FAILURE_SECONDS = 0.5


class Session:
    def __init__(
        self,
        handle: JobHandle,
        join: JoinRequest,
        write_initial: WriteInitial,
        compression: str = "",
        last: job_pb2.Job | None = None,
    ) -> None:
        """`last` is the end of the script's fit before this one."""
        membership = self._membership = handle.membership
        self._settings, self._outage = handle.settings, Outage(handle.settings.storage_timeout)
        self._spec, self._limits, self._sync = join.spec, join.limits, join.spec.batches_per_step
        peers = self._peers = Peers(membership, handle.access)
        self.stopwatch = Stopwatch()
        self._master = MasterLink(membership, peers, join, write_initial)
        self._shards = ShardLink(handle, peers, join.spec, compression, self.stopwatch)
        self._join, self._ending = join, Ending(handle, join, last)
        self._plan: Plan | None = None
        self._segment = 0  # of a stream: the number of the one that the plan is for
        self._trouble = ""  # what the last call has left it waiting for
        self._grant = Grant()  # the last one
        self._fresh = False  # the weights are those of this trainer's own last push
        self._staged: set[BatchId] = set()  # sync: pushed for the current step
        self._first_step = 0  # sync: of the last grant's tasks
        self._last_of_step = False
        self._pulled: tuple[int, bool] | None = None  # a call's serial, and whether it is averaged
        self._answer = Answer()  # to the last hook
        self.void = False  # a lookup has failed, so the batch or call in hand counts for nothing
        self.end: job_pb2.Job | None = None

    @property
    def job_id(self) -> str:
        return self._membership.view.job.id

    @property
    def stage(self) -> int:
        return self._join.stage

    @property
    def replayed(self) -> bool:
        """Whether the fit had ended before this session began."""
        return self._ending.replayed

    @property
    def step(self) -> int:
        """Of the weights in the lanes' memory."""
        return self._shards.step

    def events(self) -> Iterator[Event]:
        """Until the job ends. Its last record is then in `end`."""
        while not self._over():
            try:
                work = yield from self._find_work()
                self.stopwatch.asked(waited=not isinstance(work, Grant) or work.waited)
                if work:
                    self._shards.work_on(work)
                if isinstance(work, Call):
                    with self.stopwatch.at_barrier():
                        yield from self._run_call(work)
                elif work:
                    self._master.begin(work)
                    self._grant, self._pulled = work, None
                    yield from self._run_steps(work) if self._sync else self._run_task(work)
                    self.stopwatch.computed()
            except CallError as error:
                self._trouble = str(error)
                self._membership.pause()
                self.stopwatch.asked(waited=True)

    def push(
        self,
        push: Push,
        rows: Sequence[Rows] = (),
        lent: Lent | None = None,
        logged: int | None = None,
    ) -> Update | None:
        """None if the shards were lost. The batch is then granted again, unless it was applied.

        `logged` is the step of the log's last line, if this trainer writes the log.
        """
        shards, step = self._shards, self._shards.step
        shards.logged = logged
        if push.skips:
            self._master.report.bad_records |= any(skip.HasField("record") for skip in push.skips)
        try:
            if self._sync:
                self._staged.add(BatchId(push.epoch, push.task, push.index))
                self._exchange_step(Exchange(push, step=step, wait=self._last_of_step), rows, lent)
            else:
                shards.exchange(Exchange(push), rows, lent)
                self._master.done, self._fresh = push.index + 1, True
        except CallError:
            self.stopwatch.asked(waited=True)
            return None
        self.stopwatch.pushed(push, staleness=0 if self._sync else shards.step - step - 1)
        return shards.take_update()

    def look_up(self, rows: Sequence[Rows]) -> bool:
        """Fill in rows of tables. False if the shards were lost."""
        try:
            self._shards.look_up(rows)
        except CallError as error:
            self._trouble, self.void = str(error), True
            if self._shards.exact:  # a batch goes on, since it may be in the user's loop
                raise ShoalError(
                    "The shards were lost. This hook or validation will be run again."
                ) from None
        return not self.void

    def request(self, *, stop: bool, save: bool) -> Update | None:
        """Ask for a barrier between two batches. None if the shards were lost."""
        self._fresh = False
        with suppress(CallError):
            self._shards.exchange(Exchange(step=self.step, stop=stop, save=save))
            return self._shards.take_update()
        return None

    def answer(self, call: Call, answer: Answer) -> None:
        if self.void:
            return
        answer.MergeFrom(Answer(**{field: getattr(call, field) for field in CALL_FIELDS}))
        if call.HasField("task"):
            answer.task = call.task
        else:
            self._answer = answer
        self._master.report.answer.CopyFrom(answer)

    def confirm_non_finite(self, batch: BatchId) -> bool:
        """Whether this trainer's finding settles it. If not, `fail` has another try the batch."""
        if doubted := (named := self._named(batch)) in self._grant.doubted:
            self._master.report.not_finite.append(named)
        return doubted or self._grant.alone

    def tell_verdicts(self, verdicts: Sequence[Verdict]) -> None:
        self._master.report.verdicts.extend(verdicts)

    def tell_schedule(self, state: job_pb2.ScheduleState | None) -> None:
        if state:
            self._master.report.schedule.CopyFrom(state)

    def fail(self, batch: BatchId | None, message: str, kind: Kind) -> None:
        """Give up the batch or call in hand. It is tried again, unless that has been done enough."""
        text = message.encode(errors="backslashreplace").decode()
        named = self._named(batch) if batch else None
        self._master.failure = Failure(batch=named, message=text, kind=kind)

    def leave(self) -> None:
        """Hand back this trainer's tasks, and pass on a failure if there is one."""
        final = self._master.failure and self._master.failure.kind == Failure.FINAL
        self._shards.drop()
        self._hand_back()
        self._membership.announce_leaving()
        # The job saves its work first, and should be known to have failed when this process exits.
        if final and not self._master.failure:
            self._pause(self._settings.grace_period)

    def wait_out(self, action: Callable[[], T]) -> T:
        return wait_out(action, self._settings.storage_timeout)

    def disown(self) -> object:
        """In a forked child: have every call refused, and return what must not be freed."""
        return self._shards.disown()

    def stop(self) -> None:
        """Have the job end where it is, and wait for that."""
        StopRequest(self._membership, self._membership.ttl).keep_until(self._over)

    def close(self) -> None:
        self._shards.close()
        self._peers.close()

    def _named(self, local: BatchId) -> job_pb2.Batch:
        """As the master knows it."""
        assert self._plan
        return self._plan.round_of(local).message()

    def _pause(self, seconds: float) -> None:
        self._membership.wait_for(lambda: self._ending.run.has_ended(self._join.run), seconds)

    def _pause_after(self, failure: Failure) -> None:
        """Let a passing fault pass."""
        if failure.kind == Failure.STORAGE:
            log.warning("waiting for %s", waiting_for_storage(failure.message))
            self._pause(self._outage.pause(time.monotonic()))
        elif failure.kind != Failure.NOT_FINITE:
            self._pause(_AFTER_FAILURE_SECONDS)

    def _over(self) -> bool:
        self._shards.check_not_forked()
        self.end = self._ending.reached()
        return self.end is not None

    def _find_work(self) -> Generator[Event, None, Grant | Call | None]:
        """Take the next step toward work: join, open lanes, or ask for some."""
        membership, master, shards = self._membership, self._master, self._shards
        view, fresh, self._fresh = membership.view, self._fresh, False
        if not fresh:
            membership.say_waiting(self._trouble)
        if not master.joined:
            if (joined := self.wait_out(master.join)) and not self._plan:
                self._plan = Plan(self._spec, joined.plan)
                catalog = Catalog.of(self._spec.data, joined.files)
                self._dir = location(joined.dir)
                yield Planned(self._plan, catalog, self._dir)
        elif shards.connected and view.serves(shards.generation):
            return (yield from self._ask(fresh))
        else:
            # Without lanes it must hold no task, or one that is cut off would stall the job.
            shards.drop()
            if master.holds_work or master.failure:
                self._hand_back()
            if view.serves(view.job.generation):
                connected = shards.connect(view.job)
                self._staged.clear()
                self._pulled, master.serial, self.void = None, None, False
                yield connected
            elif view.job.term != master.term:  # its master may need a trainer before it can serve
                master.joined = False
            else:
                membership.wait_for(lambda: membership.view is not view, 1.0)
        return None

    def _ask(self, fresh: bool) -> Generator[Event, None, Grant | Call | None]:
        master = self._master
        progressed = master.report.HasField("last") or master.report.HasField("answer")
        failed, reply = master.failure, self._tell_master()
        if failed:
            self._pause_after(failed)
            return None
        if progressed:
            self._outage.end()
        self._trouble = "data" if reply.waits and reply.global_zero else ""
        if reply.HasField("hooks") and reply.hooks.segment.number != self._segment:
            yield self._follow(reply.hooks.segment)
        yield reply
        if master.failure:
            return None
        if reply.HasField("hooks"):
            master.serial = reply.hooks.serial
        if not (reply.HasField("grant") or reply.HasField("call")):
            return None
        self._membership.stop_waiting()
        self._fresh = fresh and reply.HasField("grant") and not reply.grant.waited
        return reply.grant if reply.HasField("grant") else reply.call

    def _follow(self, segment: job_pb2.Segment) -> Planned:
        self._plan, self._segment = Plan(self._spec, segment.plan), segment.number
        return Planned(self._plan, Catalog.of_segment(segment), self._dir)

    def _tell_master(self, *, leave: bool = False) -> NextReply:
        report, shards = self._master.report, self._shards
        self.stopwatch.move_into(report)
        report.generation, report.halt, report.leave = shards.generation, shards.halt, leave
        report.lane = shards.lane
        reply = self._master.next()
        shards.halt &= not self._master.joined
        return reply

    def _hand_back(self) -> None:
        if self._plan and not self.end:
            with suppress(CallError):  # then the tasks return by the lease or the time-out
                self._tell_master(leave=True)

    def _run_call(self, call: Call) -> Iterator[Event]:
        # A new master asks again for what the last one did not live to pass on.
        if not call.HasField("task") and answers(self._answer, call):
            self._master.report.answer.CopyFrom(self._answer)
            return
        averaged = call.hook in VALIDATION_HOOKS
        if self._pulled != (call.serial, averaged):
            self._shards.exchange(Exchange(step=call.step, averaged=averaged))
            self._pulled = call.serial, averaged
            self._staged.clear()
            yield self._shards.take_update()
        yield call

    def _run_task(self, grant: Grant) -> Iterator[Event]:
        if not self._fresh or self._limits.HasField("max_staleness"):
            self._shards.exchange(Exchange())
            yield self._shards.take_update()
        epoch, task = grant.epoch, grant.tasks[0]
        for batch in [BatchId(epoch, task, index) for index in range(grant.start, grant.stop)]:
            yield batch
            if self._interrupted():
                return

    def _run_steps(self, grant: Grant) -> Iterator[Event]:
        assert self._plan
        self._first_step = self._plan.step_of(BatchId(grant.epoch, grant.tasks[0], 0))
        first, end = self._first_step + grant.start, self._first_step + grant.stop
        shards, tasks = self._shards, set(grant.tasks)
        if not self._fresh or shards.step != first:
            self._exchange_step(Exchange(step=max(first, shards.step)))
            yield shards.take_update()
        while (step := shards.step) < end and not self._interrupted():
            batches = self._plan.batches_of(step)
            mine = [batch for batch in batches if batch.task in tasks and batch not in self._staged]
            if not mine:
                self._exchange_step(Exchange(step=step, wait=True))
                yield shards.take_update()
            for batch in mine:
                self._last_of_step = batch is mine[-1]
                yield batch
                if self._interrupted():
                    return
                if shards.step != step:
                    break
            if shards.step == step:
                return  # others are slow or dead: the master may have their tasks for us

    def _exchange_step(
        self, request: Exchange, rows: Sequence[Rows] = (), lent: Lent | None = None
    ) -> None:
        step = self._shards.exchange_step(request, rows, lent)
        if step != request.step:
            self._staged.clear()
        self._master.done, self._fresh = step - self._first_step, True

    def _interrupted(self) -> bool:
        return self._shards.halt or not self._shards.connected or self._master.failure is not None
