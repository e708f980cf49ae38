"""A trainer's side of the protocol: from grants to batches, and from pushes to fresh weights.

Nothing is ever sent twice from here. When a call fails, the trainer tells the master how far it
got, and asks again; the ledgers make it harmless if a batch then runs twice.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from shoal.cluster.membership import Membership
from shoal.cluster.net.access import Access
from shoal.cluster.net.rpc import CallError
from shoal.cluster.peers import Peers
from shoal.cluster.view import View
from shoal.data.plan import BatchId, Plan
from shoal.job.agenda import VALIDATION_HOOKS
from shoal.job.stopping import StopRequest
from shoal.lane.headers import Exchange, Push, Reply
from shoal.lane.payload import Lent
from shoal.proto import job_pb2, master_pb2
from shoal.proto.master_pb2 import Grant
from shoal.tensors.rows import Rows
from shoal.trainer.client.ending import Ending
from shoal.trainer.client.master_link import MasterLink
from shoal.trainer.client.shard_link import ShardLink
from shoal.trainer.client.stopwatch import Stopwatch

_AFTER_FAILURE_SECONDS = 0.5


class Worker(Protocol):
    """What a session needs of the model and the data."""

    def write_initial(self, folder: Path) -> job_pb2.Part: ...

    def on_plan(self, plan: Plan, joined: master_pb2.JoinReply, job_dir: Path) -> None: ...

    def on_memory(self, memory: memoryview, lent: Lent | None) -> None:
        """Weights now arrive in the first half. Gradients leave from the second, or from `lent`."""

    def on_weights(self, replies: Sequence[Reply]) -> None:
        """Each shard's says which tensors it has just sent."""

    def on_reply(self, reply: master_pb2.NextReply) -> None: ...

    def on_call(self, call: master_pb2.Call) -> master_pb2.Answer | None:
        """Run a job hook or a validation task on the weights that have arrived. None if it failed."""


class Session:
    def __init__(
        self,
        membership: Membership,
        transport: str,
        join: master_pb2.JoinRequest,
        worker: Worker,
        access: Access,
        *,
        compression: str = "",
        check: Callable[[], None] = lambda: None,
        launched: bool = False,
    ) -> None:
        """`check` is called between waits, and may raise to end them. `launched` is as in Ending."""
        self._membership, self._worker, self._check = membership, worker, check
        spec, limits = join.spec, join.limits
        self._spec, self._limits, self._sync = spec, limits, spec.batches_per_step > 0
        peers = self._peers = Peers(membership, access)
        self.stopwatch = Stopwatch()
        self.shards = ShardLink(
            membership, peers, spec, transport, compression, self.stopwatch, worker.on_weights
        )
        self._master = MasterLink(membership, peers, join, worker.write_initial)
        self._ending = Ending(membership, spec, limits, launched)
        self._plan: Plan | None = None
        self._joined = False
        self._trouble = ""  # why the last call failed
        self._report = master_pb2.NextRequest()  # what the master has not heard yet
        self._done = 0  # for the report: how far the last grant has got
        self._failure: master_pb2.Failure | None = None  # for the report too
        self._holds_work = False  # as far as the master knows
        self._fresh = False  # the weights are those of this trainer's own last push
        self._staged: set[BatchId] = set()  # sync: pushed for the current step
        self._first_step = 0  # sync: of the last grant's tasks
        self._last_of_step = False
        self._serial: int | None = None  # of the hooks' state that the worker has
        self._pulled: tuple[int, bool] | None = None  # that serial, and whether it was the average
        self._answer = master_pb2.Answer()  # to the last hook
        self.end: job_pb2.Job | None = None

    @property
    def job_id(self) -> str:
        return self._membership.view.job.id

    def batches(self) -> Iterator[BatchId]:
        """Yield batches until the job ends. Each gets one `submit` or one `fail`."""
        while not self._over():
            try:
                work = self._ask()
                self.stopwatch.asked(waited=not isinstance(work, Grant) or work.waited)
                if not work:
                    continue
                self.shards.term, self.shards.barrier = work.term, work.barrier
                self.shards.exact = isinstance(work, master_pb2.Call)
                if isinstance(work, master_pb2.Call):
                    with self.stopwatch.at_barrier():
                        self._run_call(work)
                else:
                    self._report.last.CopyFrom(work)
                    self._done, self._pulled = work.start, None
                    run = self._run_steps if self._sync else self._run_task
                    yield from run(work)
                    self.stopwatch.computed()
            except CallError as error:
                self._trouble = str(error)
                self._membership.pause()
                self.stopwatch.asked(waited=True)

    def submit(self, push: Push, rows: Sequence[Rows] = ()) -> None:
        """Push the batch in hand. If that fails, it will be granted again."""
        step = self.shards.step
        try:
            if self._sync:
                self._staged.add(BatchId(push.epoch, push.task, push.index))
                self._exchange_step(step, push, self._last_of_step, rows)
                self.stopwatch.pushed(push, 0)
            else:
                self.shards.exchange(Exchange(push), rows)
                self._done, self._fresh = push.index + 1, True
                self.stopwatch.pushed(push, self.shards.step - step - 1)
        except CallError:
            self.stopwatch.asked(waited=True)
        if push.skips:
            self._report.bad_records |= any(skip.HasField("record") for skip in push.skips)

    def look_up(self, rows: Rows) -> bool:
        """Fill in a table's rows. If that fails, the batch or call in hand is void."""
        if self.shards.lanes:
            try:
                self.shards.look_up(rows)
            except CallError as error:
                self._trouble = str(error)
        return self.shards.lanes is not None

    def request(self, *, stop: bool, save: bool) -> None:
        """Ask for a barrier between two batches."""
        with suppress(CallError):
            self.shards.exchange(Exchange(step=self.shards.step, stop=stop, save=save))
            self._fresh = False

    def fail(self, batch: BatchId | None, message: str, *, final: bool) -> None:
        """Give up the batch or call in hand. It is tried again, unless that has been done enough."""
        text = message.encode(errors="backslashreplace").decode()
        named = batch.message() if batch else None
        self._failure = master_pb2.Failure(batch=named, message=text, final=final)

    def leave(self) -> None:
        """Hand back this trainer's tasks, and pass on a failure if there is one."""
        self.shards.drop()
        self._hand_back()
        self._membership.announce_leaving()

    def stop(self) -> None:
        """Have the job end where it is, and wait for that."""
        membership = self._membership
        request = StopRequest(membership, membership.ttl)
        try:
            while not self._over():
                request.keep()
                membership.pause(min(1.0, membership.ttl / 4))
        finally:
            request.withdraw()

    def close(self) -> None:
        self.shards.drop()
        self._peers.close()

    def _over(self) -> bool:
        self._check()
        self.end = self._ending.reached()
        return self.end is not None

    def _ask(self) -> Grant | master_pb2.Call | None:
        """Take the next step toward work: join, open lanes, or ask for some."""
        membership = self._membership
        view, fresh, self._fresh = membership.view, self._fresh, False
        if not fresh:
            membership.say_waiting(self._trouble)
        if not self._joined:
            self._join()
        elif (lanes := self.shards.lanes) and view.serves(lanes.generation):
            self._report.generation = lanes.generation
            if self._serial is None:
                self._report.ClearField("serial")
            else:
                self._report.serial = self._serial
            failed, reply = self._failure, self._tell_master()
            if failed:  # let another trainer try the batch, or a passing fault pass
                membership.wait_for(lambda: membership.ended, _AFTER_FAILURE_SECONDS)
                return None
            self._trouble = ""
            self._worker.on_reply(reply)
            if self._failure:
                return None
            if reply.HasField("hooks"):
                self._serial = reply.hooks.serial
            if reply.HasField("grant") or reply.HasField("call"):
                membership.stop_waiting()
                self._fresh = fresh and reply.HasField("grant") and not reply.grant.waited
                return reply.grant if reply.HasField("grant") else reply.call
        else:
            # Without lanes it must hold no task, or one that is cut off would stall the job.
            self.shards.drop()
            if self._holds_work or self._failure:
                self._hand_back()
            if view.serves(view.job.generation):
                self._connect(view)
            else:
                membership.wait_for(lambda: membership.view is not view, 1.0)
        return None

    def _join(self) -> None:
        if reply := self._master.join():
            self._joined = True
            if not self._plan:
                self._plan = Plan(self._spec, reply.plan)
                self._worker.on_plan(self._plan, reply, Path(reply.dir))

    def _tell_master(self) -> master_pb2.NextReply:
        report = self._report
        self.stopwatch.move_into(report)
        report.done, report.halt = self._done, self.shards.halt
        if self._failure:
            report.failure.CopyFrom(self._failure)
        reply = self._master.next(report)
        self._joined = not reply.join
        if self._joined:
            self._report = master_pb2.NextRequest()
            self._done, self._failure, self.shards.halt = 0, None, False
            self._holds_work = reply.HasField("grant") or reply.HasField("call")
        return reply

    def _hand_back(self) -> None:
        if self._plan and not self.end:
            self._report.leave = True
            with suppress(CallError):  # then the tasks return by the lease or the time-out
                self._tell_master()
            self._report.leave = False

    def _connect(self, view: View) -> None:
        lanes = self.shards.connect(view.job)
        self._worker.on_memory(lanes.memory, lanes.lent)
        self._staged.clear()
        self._serial = self._pulled = None

    def _run_call(self, call: master_pb2.Call) -> None:
        named = {field: getattr(call, field) for field in ("generation", "serial", "hook", "step")}
        is_task = call.HasField("task")
        # A new master asks again for what the last one did not live to pass on.
        if not is_task and all(getattr(self._answer, f) == value for f, value in named.items()):
            self._report.answer.CopyFrom(self._answer)
            return
        averaged = call.hook in VALIDATION_HOOKS
        if self._pulled != (call.serial, averaged):
            self.shards.exchange(Exchange(step=call.step, averaged=averaged))
            self._pulled = call.serial, averaged
            self._staged.clear()
        if (answer := self._worker.on_call(call)) and self.shards.lanes:
            answer.MergeFrom(master_pb2.Answer(**named, task=call.task if is_task else None))
            self._report.answer.CopyFrom(answer)
            self._answer = self._answer if is_task else answer

    def _run_task(self, grant: Grant) -> Iterator[BatchId]:
        if not self._fresh or self._limits.HasField("max_staleness"):
            self.shards.exchange(Exchange())
        epoch, task = grant.epoch, grant.tasks[0]
        for batch in [BatchId(epoch, task, index) for index in range(grant.start, grant.stop)]:
            yield batch
            if self._interrupted():
                return

    def _interrupted(self) -> bool:
        return self.shards.halt or self.shards.lanes is None or self._failure is not None

    def _run_steps(self, grant: Grant) -> Iterator[BatchId]:
        assert self._plan
        self._first_step = self._plan.step_of(BatchId(grant.epoch, grant.tasks[0], 0))
        first, end = self._first_step + grant.start, self._first_step + grant.stop
        tasks = set(grant.tasks)
        if not self._fresh or self.shards.step != first:
            self._exchange_step(max(first, self.shards.step))
        while (step := self.shards.step) < end and not self._interrupted():
            batches = self._plan.batches_of(step)
            mine = [batch for batch in batches if batch.task in tasks and batch not in self._staged]
            if not mine:
                self._exchange_step(step, wait=True)
            for batch in mine:
                self._last_of_step = batch is mine[-1]
                yield batch
                if self._interrupted():
                    return
                if self.shards.step != step:
                    break
            if self.shards.step == step:
                return  # others are slow or dead: the master may have their tasks for us

    def _exchange_step(
        self,
        step: int,
        push: Push | None = None,
        wait: bool = False,
        rows: Sequence[Rows] = (),
    ) -> None:
        """Exchange until the weights from every shard are those of one step."""
        replies = self.shards.exchange(Exchange(push, step=step, wait=wait), rows)
        while True:
            # A step is applied only once it is complete everywhere. Any trainer may say that it is.
            known = max(reply.step for reply in replies)
            known += all(reply.step == known and reply.complete for reply in replies)
            if all(reply.step == known for reply in replies):
                break
            replies = self.shards.exchange(Exchange(step=known))
        if known != step:
            self._staged.clear()
        self._done, self._fresh = known - self._first_step, True
