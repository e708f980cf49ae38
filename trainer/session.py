"""A trainer's side of the protocol: from grants to batches, and from pushes to fresh weights.

Nothing is ever sent twice from here. When a call fails, the trainer tells the master how far it
got, and asks again; the ledgers make it harmless if a batch then runs twice.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from shoal.cluster.access import Access
from shoal.cluster.agenda import VALIDATION_HOOKS
from shoal.cluster.layout import Layout
from shoal.cluster.membership import Membership
from shoal.cluster.peers import Peers
from shoal.cluster.rows import Rows
from shoal.cluster.rpc import CallError
from shoal.cluster.settings import Settings
from shoal.cluster.stopping import StopRequest
from shoal.cluster.view import View
from shoal.data.plan import BatchId, Plan
from shoal.proto import job_pb2, master_pb2, pserver_pb2
from shoal.proto.master_pb2 import Grant
from shoal.trainer.ending import Ending
from shoal.trainer.lanes import Lanes
from shoal.trainer.master_link import MasterLink
from shoal.trainer.stopwatch import Stopwatch

_AFTER_FAILURE_SECONDS = 0.5


class Worker(Protocol):
    """What a session needs of the model and the data."""

    def write_initial(self, folder: Path) -> job_pb2.Part: ...

    def on_plan(self, plan: Plan, joined: master_pb2.JoinReply, job_dir: Path) -> None: ...

    def on_memory(self, memory: memoryview) -> None:
        """From now on the weights arrive in the first half, and gradients leave from the second."""

    def on_weights(self, replies: Sequence[pserver_pb2.Reply]) -> None:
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
        *,
        access: Access | None = None,
        compression: str = "",
        check: Callable[[], None] = lambda: None,
        launched: bool = False,
    ) -> None:
        """`check` is called between waits, and may raise to end them. `launched` is as in Ending."""
        self._membership, self._transport, self._worker = membership, transport, worker
        spec, limits = join.spec, join.limits
        self._spec, self._limits, self._check = spec, limits, check
        self._layout, self._sync = Layout(spec.tensors), spec.batches_per_step > 0
        self._peers = Peers(membership, access or Access(Settings()))
        self._compression, self.stopwatch = compression, Stopwatch()
        self._exact = False  # a hook or validation must see the weights uncompressed
        self._master = MasterLink(membership, self._peers, join, worker.write_initial)
        self._ending = Ending(membership, spec, limits, launched)
        self._plan: Plan | None = None
        self._joined = False
        self._trouble = ""  # why the last call failed
        self._lanes: Lanes | None = None
        self._report = master_pb2.NextRequest()  # what the master has not heard yet
        self._holds_work = False  # as far as the master knows
        self._fresh = False  # the weights are those of this trainer's own last push
        self._staged: set[BatchId] = set()  # sync: pushed for the current step
        self._last_of_step = False
        self._authority = 0, 0  # the term and barrier of the work in hand
        self._serial: int | None = None  # of the hooks' state that the worker has
        self._pulled: tuple[int, bool] | None = None  # that serial, and whether it was the average
        self._answer = master_pb2.Answer()  # to the last hook
        self.generation = self.step = 0
        self.means: Mapping[str, float] = {}
        self.logged: int | None = None  # set while this trainer writes the log
        self.windows: Sequence[job_pb2.Window] = ()
        self.end: job_pb2.Job | None = None
        membership.on_view = self._on_view

    @property
    def connected(self) -> bool:
        return self._lanes is not None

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
                self._authority = work.term, work.barrier
                self._exact = isinstance(work, master_pb2.Call)
                if isinstance(work, master_pb2.Call):
                    with self.stopwatch.at_barrier():
                        self._run_call(work)
                else:
                    self._report.last.CopyFrom(work)
                    self._report.done, self._pulled = work.start, None
                    run = self._run_steps if self._sync else self._run_task
                    yield from run(work)
                    self.stopwatch.compute += self.stopwatch.lap()
            except CallError as error:
                self._trouble = str(error)
                self._membership.pause()
                self.stopwatch.asked(waited=True)

    def submit(self, request: pserver_pb2.Exchange, rows: Sequence[Rows] = ()) -> None:
        """Push the batch in hand. If that fails, it will be granted again."""
        step, push = self.step, request.push
        try:
            if self._sync:
                self._staged.add(BatchId(push.epoch, push.task, push.index))
                self._exchange_step(step, request, self._last_of_step, rows)
            else:
                self._exchange(request, rows)
                self._report.done, self._fresh = push.index + 1, True
            self.stopwatch.pushed(push, 0 if self._sync else max(0, self.step - step - 1))
        except CallError:
            self.stopwatch.asked(waited=True)
        if push.skips:
            self._report.bad_records |= any(skip.HasField("record") for skip in push.skips)

    def look_up(self, rows: Rows) -> bool:
        """Fill in a table's rows. If that fails, the batch or call in hand is void."""
        if lanes := self._lanes:
            try:
                self.stopwatch.compute += self.stopwatch.lap()
                self.stopwatch.exchanged(lanes.look_up(rows, exact=self._exact))
            except BaseException as error:
                self._drop_lanes()
                if not isinstance(error, CallError):
                    raise
                self._trouble = str(error)
        return self.connected

    def request(self, *, stop: bool, save: bool) -> None:
        """Ask for a barrier between two batches."""
        with suppress(CallError):
            self._exchange(pserver_pb2.Exchange(step=self.step, stop=stop, save=save))
            self._fresh = False

    def fail(self, batch: BatchId | None, message: str, *, final: bool) -> None:
        """Give up the batch or call in hand. It is tried again, unless that has been done enough."""
        text = message.encode(errors="backslashreplace").decode()
        failure = master_pb2.Failure(batch=batch and batch.message(), message=text, final=final)
        self._report.failure.CopyFrom(failure)

    def leave(self) -> None:
        """Hand back this trainer's tasks, and pass on a failure if there is one."""
        self._drop_lanes()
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
        self._drop_lanes()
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
        elif self._lanes and view.serves(self._lanes.generation):
            self._report.generation = self._lanes.generation
            if self._serial is None:
                self._report.ClearField("serial")
            else:
                self._report.serial = self._serial
            failed, reply = self._report.HasField("failure"), self._tell_master()
            if failed:  # let another trainer try the batch, or a passing fault pass
                membership.wait_for(lambda: membership.ended, _AFTER_FAILURE_SECONDS)
                return None
            self._trouble = ""
            self._worker.on_reply(reply)
            if self._report.HasField("failure"):
                return None
            if reply.HasField("hooks"):
                self._serial = reply.hooks.serial
            if reply.HasField("grant") or reply.HasField("call"):
                membership.stop_waiting()
                self._fresh = fresh and reply.HasField("grant") and not reply.grant.waited
                return reply.grant if reply.HasField("grant") else reply.call
        else:
            # Without lanes it must hold no task, or one that is cut off would stall the job.
            self._drop_lanes()
            if self._holds_work or self._report.HasField("failure"):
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
        self.stopwatch.move_into(self._report)
        reply = self._master.next(self._report)
        self._joined = not reply.join
        if self._joined:
            self._report = master_pb2.NextRequest()
            self._holds_work = reply.HasField("grant") or reply.HasField("call")
        return reply

    def _hand_back(self) -> None:
        if self._plan and not self.end:
            self._report.leave = True
            with suppress(CallError):  # then the tasks return by the lease or the time-out
                self._tell_master()
            self._report.leave = False

    def _connect(self, view: View) -> None:
        lanes = self._lanes = Lanes(view.job, self._layout, self._peers, self._compression)
        self._on_view(self._membership.view)
        try:
            # Shared memory rounds nothing, and a sync job's bits must not depend on the lane.
            lanes.open("grpc" if view.job.grpc_only or self._spec.compression else self._transport)
        except CallError:
            self._drop_lanes()
            raise
        self._worker.on_memory(lanes.memory)
        self._staged.clear()
        self.generation, self.step = lanes.generation, 0
        self._serial = self._pulled = self.logged = None
        self.windows = ()

    def _on_view(self, view: View) -> None:
        """Called by the watcher's thread, to end a call to a shard that will never answer."""
        if (lanes := self._lanes) and not view.serves(lanes.generation):
            lanes.close()

    def _drop_lanes(self) -> None:
        lanes, self._lanes = self._lanes, None
        if lanes:
            lanes.close()

    @property
    def _interrupted(self) -> bool:
        return not self._lanes or self._report.halt or self._report.HasField("failure")

    def _run_call(self, call: master_pb2.Call) -> None:
        named = {field: getattr(call, field) for field in ("generation", "serial", "hook", "step")}
        is_task = call.HasField("task")
        # A new master asks again for what the last one did not live to pass on.
        if not is_task and all(getattr(self._answer, f) == value for f, value in named.items()):
            self._report.answer.CopyFrom(self._answer)
            return
        averaged = call.hook in VALIDATION_HOOKS
        if self._pulled != (call.serial, averaged):
            self._exchange(pserver_pb2.Exchange(step=call.step, averaged=averaged))
            self._pulled = call.serial, averaged
            self._staged.clear()
        if (answer := self._worker.on_call(call)) and self._lanes:
            answer.MergeFrom(master_pb2.Answer(**named, task=call.task if is_task else None))
            self._report.answer.CopyFrom(answer)
            self._answer = self._answer if is_task else answer

    def _run_task(self, grant: Grant) -> Iterator[BatchId]:
        if not self._fresh or self._limits.HasField("max_staleness"):
            self._exchange(pserver_pb2.Exchange())
        epoch, task = grant.epoch, grant.tasks[0]
        for index in range(grant.start, grant.stop):
            yield BatchId(epoch, task, index)
            if self._interrupted:
                return

    def _run_steps(self, grant: Grant) -> Iterator[BatchId]:
        assert self._plan
        first = self._plan.step_of(BatchId(grant.epoch, grant.tasks[0], grant.start))
        end, tasks = first + grant.stop - grant.start, set(grant.tasks)
        if not self._fresh or self.step != first:
            self._exchange_step(max(first, self.step))
        while (step := self.step) < end and not self._interrupted:
            batches = self._plan.batches_of(step)
            mine = [batch for batch in batches if batch.task in tasks and batch not in self._staged]
            if not mine:
                self._exchange_step(step, wait=True)
            for batch in mine:
                self._last_of_step = batch is mine[-1]
                yield batch
                if self._interrupted:
                    return
                if self.step != step:
                    break
            if self.step == step:
                return  # others are slow or dead: the master may have their tasks for us

    def _exchange_step(
        self,
        step: int,
        request: pserver_pb2.Exchange | None = None,
        wait: bool = False,
        rows: Sequence[Rows] = (),
    ) -> None:
        """Exchange until the weights from every shard are those of one step."""
        request = request or pserver_pb2.Exchange()
        request.step, request.wait = step, wait
        replies = self._exchange(request, rows)
        while True:
            # A step is applied only once it is complete everywhere. Any trainer may say that it is.
            known = max(reply.step for reply in replies)
            known += all(reply.step == known and reply.complete for reply in replies)
            if all(reply.step == known for reply in replies):
                break
            replies = self._exchange(pserver_pb2.Exchange(step=known))
        if known != step:
            self._staged.clear()
        assert self._plan
        grant = self._report.last
        self._report.done = known - self._plan.step_of(BatchId(grant.epoch, grant.tasks[0], 0))
        self._fresh = True

    def _exchange(
        self, request: pserver_pb2.Exchange, rows: Sequence[Rows] = ()
    ) -> list[pserver_pb2.Reply]:
        if not self._lanes:
            raise CallError("the shards were lost")
        request.term, request.barrier = self._authority
        if self.logged is not None:
            request.logged = self.logged
        if self._exact:
            request.exact = True
        stopwatch = self.stopwatch
        stopwatch.compute += stopwatch.lap()
        try:
            replies = self._lanes.exchange(request, rows)
        except BaseException:  # an interrupt too leaves a lane in the middle of a frame
            self._drop_lanes()
            raise
        stopwatch.exchanged(replies)
        first = replies[0]
        self.step, self.means = first.step, first.means
        self.windows = () if self.logged is None else first.windows
        self._worker.on_weights(replies)
        for reply in replies:
            if reply.halt:
                self._report.halt = True
        return replies
