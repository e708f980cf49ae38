"""What a shard does with each request, whichever way the request came."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from shoal.cluster.net.prometheus import Figure
from shoal.files import location
from shoal.lane.headers import Exchange, Reply, norm_of
from shoal.lane.payload import MOST_ROW_BYTES
from shoal.process import memory
from shoal.process.logs import log
from shoal.proto import pserver_pb2 as pb
from shoal.proto.job_pb2 import TableSize
from shoal.pserver.dense.blocks import WeightBuffer, floats
from shoal.pserver.pacing import Pacing
from shoal.pserver.refusal import RefusedError
from shoal.pserver.saver import Saver
from shoal.pserver.state import ShardState
from shoal.tensors.blocks import Layout, Piece, lazy_memory
from shoal.tensors.rows import Rows, Values
from shoal.update_rules.allowed import Allowed
from shoal.update_rules.rule import Floats

# A waiting trainer goes back to the master this often, in case it must take over a dead one's tasks.
_WAIT_SECONDS = 0.25
_MOST_SLOTS = 10**6


@dataclass(slots=True)
class LaneState:
    """A trainer's two buffers, and what it has been sent."""

    generation: int
    buffer: WeightBuffer
    gradients: Floats


class Shard:
    """No file is read or written under its lock."""

    def __init__(
        self,
        id: str,
        max_memory: Callable[[int], int] = lambda slots: 0,
        allowed: Allowed | None = None,
    ) -> None:
        """`max_memory` gives 0 for no limit."""
        self._id, self._max_memory, self._allowed = id, max_memory, allowed or Allowed()
        self._generation = self._term = self._barrier = 0
        self._state: ShardState | None = None
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._loading = False
        self._saver = Saver(self._changed)
        self._busy_seconds = 0.0
        self.pacing = Pacing()

    def load(self, request: pb.LoadRequest) -> pb.LedgerReply:
        fence, slot, slots = request.fence, request.slot, request.slots
        with self._lock:
            self._check_addressee(fence)
            if not 0 <= slot < slots <= _MOST_SLOTS:
                raise RefusedError(f"there is no slot {slot} of {slots}")
            self._wait_for_load()
            authority = fence.generation, fence.term, fence.barrier
            if authority < (self._generation, self._term, self._barrier):
                raise self._too_old()
            if authority[:2] > (self._generation, self._term):
                self._saver.give_up()
            if fence.generation > self._generation:
                self._state = None  # first, so that two generations are never in memory at once
            self._generation, self._term, self._barrier = authority
            self._changed.notify_all()
            # Loading twice would undo what trainers have been told is applied.
            if not self._state:
                checkpoint = location(request.checkpoint)
                with self._unlocked_to_load():
                    state = ShardState(
                        checkpoint, slot, slots, self._max_memory(slots), self._allowed
                    )
                self._state = state
                log.info("holds slot %d of %d from step %d", slot + 1, slots, state.ledger.steps)
            return _ledger_reply(self._state)

    def read_ledger(self, request: pb.LedgerRequest) -> pb.LedgerReply:
        with self._lock:
            state = self._admit_master(request.fence)
            _catch_up(state, request.step, _norm_in(request), None)
            return _ledger_reply(state)

    def seal(self, request: pb.SealRequest) -> pb.LedgerReply:
        with self._lock:
            state = self._admit_master(request.fence)
            if request.fence.barrier < self._barrier:
                raise self._too_old()
            self._barrier = request.fence.barrier
            _catch_up(state, request.step, _norm_in(request), None)
            state.seal(request.hooks)
            return _ledger_reply(state)

    def snapshot(self, request: pb.SaveRequest) -> pb.LedgerReply:
        with self._lock:
            state = self._admit_master(request.fence)
            self._saver.begin(state, location(request.folder), request.rows)
            return _ledger_reply(state)

    def write(self, request: pb.SaveRequest) -> pb.WriteReply:
        with self._lock:
            self._admit_master(request.fence)
        return self._saver.write(location(request.folder))

    def release(self, generation: int) -> None:
        """Free the memory of a generation that has finished, for a script that goes on for long."""
        with self._lock:
            if self._generation <= generation and not self._loading:
                self._saver.give_up()
                self._state = None

    def share(self, fence: pb.Fence) -> tuple[Layout, list[Piece]]:
        """What a new lane needs to know. Lanes outlast terms."""
        with self._lock:
            self._check_addressee(fence)
            blocks = self._admit(fence.generation, self._term).blocks
            return blocks.layout, blocks.pieces

    def open_lane(self, fence: pb.Fence, memory: memoryview) -> LaneState:
        """`memory` is the weights and then the gradients, each of the layout's size."""
        with self._lock:
            blocks = self._admit(fence.generation, self._term).blocks
            weights, gradients = memory[: blocks.layout.size], memory[blocks.layout.size :]
            return LaneState(fence.generation, blocks.new_buffer(weights), floats(gradients))

    @property
    def is_async(self) -> bool:
        return bool((state := self._state) and not state.staging)

    def measure(self, fence: pb.Fence) -> pb.MeasureReply:
        """Without the lock, so that asking does not slow the job."""
        self._check_addressee(fence)
        tables = self._admit(fence.generation, self._term).tables
        reply = pb.MeasureReply(tables=tables.sizes(), max_memory=tables.max_memory)
        reply.memory = memory.resident() if sys.platform == "linux" else 0
        return reply

    def figures(self) -> Iterator[Figure]:
        """For Prometheus, and without the lock too."""
        state, busy = self._state, self._busy_seconds
        yield Figure("shard_busy_seconds_total", "Spent on pushes, pulls and lookups.", busy)
        slot = state.slot + 1 if state else 0
        yield Figure("shard_slot", "From 1, or 0 before it has one.", slot)
        if state:
            yield Figure("shard_step", "The steps in its ledger.", state.ledger.steps)
            for size in state.tables.sizes():
                yield from _table_figures(size)

    def look_up(self, lane: LaneState, asked: Sequence[Rows]) -> tuple[Reply, list[Values]]:
        """It changes nothing, so work that has been voided may do it too."""
        arrived = time.monotonic()
        with self._lock:
            began, tables = time.monotonic(), self._admit(lane.generation, self._term).tables.all
            if not all(each.table and each.number < len(tables) for each in asked):
                raise RefusedError("the lookup is for a model with other tables")
            if sum(4 * each.ids.size * tables[each.number].dim for each in asked) > MOST_ROW_BYTES:
                raise RefusedError(f"the lookup is for over {MOST_ROW_BYTES >> 30} GiB of rows")
            values = [tables[each.number].look_up(each.ids) for each in asked]
            now = time.monotonic()
            self._busy_seconds += now - began
            return Reply(seconds=now - arrived), values

    def exchange(
        self, lane: LaneState, request: Exchange, rows: Sequence[Rows] = ()
    ) -> tuple[Reply, Sequence[Rows]]:
        """Take a push, all of which has arrived, and bring the lane's weights up to date.

        Where only some rows of a tensor have changed, those are returned instead.
        """
        arrived, waited = time.monotonic(), 0.0
        with self._lock:
            state, began = self._admit_trainer(lane, request), time.monotonic()
            ledger, staging = state.ledger, state.staging
            if (push := request.push) and not state.fits(push, rows):
                raise RefusedError("the push is for a model with other tensors")
            if staging:
                waited = self._sync_exchange(state, lane, request, rows)
            elif push and ledger.is_next(push):
                state.apply_push(push, lane.gradients, rows, lane.buffer)
            elif push and not ledger.has(push):
                raise RefusedError("the batch is out of order")
            changed, changed_rows = state.refresh(lane.buffer, request.averaged)
            halt = ledger.diverged or bool(ledger.broken or state.tables.full)
            reply = Reply(ledger.steps, changed, halt=halt)
            if staging:
                reply.complete, reply.waited, reply.norm = staging.complete, waited, state.norm
                if staging.clip and reply.complete:
                    reply.norm_terms = state.norm_terms()
            state.journal.answer(request, reply)
            now = time.monotonic() - waited
            reply.seconds = now - arrived
            self._busy_seconds += now - began
            return reply, changed_rows

    def _sync_exchange(
        self, state: ShardState, lane: LaneState, request: Exchange, rows: Sequence[Rows]
    ) -> float:
        """Return the seconds that it waited for other trainers."""
        ledger, staging, step, push = state.ledger, state.staging, request.step, request.push
        assert staging
        _catch_up(state, step, request.norm, lane.buffer)
        if push and not ledger.has(push):
            if (push.epoch, push.task, push.index) not in staging.batches:
                raise RefusedError(f"the batch is not part of step {ledger.steps}")
            staging.add(push, lane.gradients, rows)
            if staging.complete:
                self._changed.notify_all()
                if state.slots == 1:  # so it is complete everywhere
                    norm = norm_of([state.norm_terms()]) if staging.clip else None
                    state.apply_staged(lane.buffer, norm)
        if not request.wait:
            return 0.0
        began = time.monotonic()
        self._changed.wait_for(
            lambda: staging.complete or ledger.steps > step or self._state is not state,
            _WAIT_SECONDS,
        )
        self._admit_trainer(lane, request)
        return time.monotonic() - began

    @contextmanager
    def _unlocked_to_load(self) -> Iterator[None]:
        self._loading = True
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()
            self._loading = False
            self._changed.notify_all()

    def _wait_for_load(self) -> None:
        while self._loading:
            self._changed.wait()

    def _check_addressee(self, fence: pb.Fence) -> None:
        if fence.shard != self._id:
            raise RefusedError("another process now has this address")

    def _admit_master(self, fence: pb.Fence) -> ShardState:
        self._check_addressee(fence)
        self._wait_for_load()
        return self._admit(fence.generation, fence.term)

    def _admit_trainer(self, lane: LaneState, request: Exchange) -> ShardState:
        while self._loading or self._saver.holds_pushes():
            self._changed.wait(_WAIT_SECONDS)
        if request.barrier != self._barrier:
            raise RefusedError("the job has passed a barrier since that work was granted")
        return self._admit(lane.generation, request.term)

    def _admit(self, generation: int, term: int) -> ShardState:
        if generation != self._generation or term != self._term or not self._state:
            raise self._too_old()
        return self._state

    def _too_old(self) -> RefusedError:
        return RefusedError(f"the shard is in generation {self._generation}, term {self._term}")


def _catch_up(
    state: ShardState, step: int, norm: float | None, buffer: WeightBuffer | None
) -> None:
    """Apply the staged step if the caller is past it, and so has seen it complete everywhere."""
    staging, applied, blocks = state.staging, state.ledger.steps, state.blocks
    if staging and step > applied:
        if step > applied + 1 or not staging.complete:
            raise RefusedError(f"step {applied} is not complete")
        if norm is not None or not staging.clip:  # or else the caller learns it from another shard
            state.apply_staged(buffer or blocks.new_buffer(lazy_memory(blocks.layout.size)), norm)


def _table_figures(size: TableSize) -> Iterator[Figure]:
    figures = {
        "rows": size.rows,
        "bytes": size.bytes,
        "rows_admitted_total": size.rows + size.evicted,
        "rows_evicted_total": size.evicted,
        "ids_held_back": size.held_back,
    }
    for name, value in figures.items():
        yield Figure(f"table_{name}", "On this shard.", value, {"table": size.name})


def _norm_in(request: pb.LedgerRequest | pb.SealRequest) -> float | None:
    return request.norm if request.HasField("norm") else None


def _ledger_reply(state: ShardState) -> pb.LedgerReply:
    staged = state.staging.tasks if state.staging else []
    return pb.LedgerReply(
        ledger=state.stored_ledger(), staged=staged, full=state.tables.full, norm=state.norm
    )
