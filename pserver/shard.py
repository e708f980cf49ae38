"""What a shard does with each request, whichever way the request came."""

import logging
import threading
from dataclasses import dataclass
from pathlib import Path

from shoal.checkpoint.manifest import read_manifest
from shoal.checkpoint.parts import Parts, part_path, write_part
from shoal.cluster.layout import Layout, Piece, lazy_memory
from shoal.data.plan import Plan
from shoal.files import sync
from shoal.proto import pserver_pb2 as pb
from shoal.pserver.blocks import Blocks, Outlet, floats
from shoal.pserver.kernels import Floats
from shoal.pserver.ledger import Ledger
from shoal.pserver.staging import Staging

log = logging.getLogger("shoal")

# A waiting trainer goes back to the master this often, in case it must take over a dead one's tasks.
_WAIT_SECONDS = 0.25


class RefusedError(Exception):
    """The request is for another shard, generation or term, or makes no sense."""


@dataclass(slots=True)
class LaneState:
    """A trainer's two buffers, and what it has been sent."""

    generation: int
    outlet: Outlet
    gradients: Floats


@dataclass(slots=True)
class _Loaded:
    slot: int
    slots: int
    plan: Plan
    blocks: Blocks
    ledger: Ledger
    staging: Staging | None


class Shard:
    def __init__(self, id: str) -> None:
        self._id = id
        self._generation = self._term = 0
        self._loaded: _Loaded | None = None
        self._lock = threading.Condition()

    def load(self, request: pb.LoadRequest) -> pb.LedgerReply:
        fence = request.fence
        with self._lock:
            self._check_addressee(fence)
            if (fence.generation, fence.term) < (self._generation, self._term):
                raise RefusedError(
                    f"the shard is in generation {self._generation}, term {self._term}"
                )
            if fence.generation > self._generation:
                self._loaded = None  # first, so that two generations are never in memory at once
            self._generation, self._term = fence.generation, fence.term
            self._lock.notify_all()
            # Loading twice would undo what trainers have been told is applied.
            self._loaded = self._loaded or _load(request)
            return _ledger_reply(self._loaded)

    def read_ledger(self, request: pb.LedgerRequest) -> pb.LedgerReply:
        with self._lock:
            loaded = self._admit_master(request.fence)
            self._catch_up(loaded, request.step, None)
            return _ledger_reply(loaded)

    def save(self, request: pb.SaveRequest) -> pb.SaveReply:
        with self._lock:
            loaded = self._admit_master(request.fence)
            part = write_part(Path(request.folder), loaded.slot, loaded.blocks.runs())
            return pb.SaveReply(ledger=loaded.ledger.state(), part=part)

    def flush(self, request: pb.SaveRequest) -> pb.FlushReply:
        with self._lock:
            slot = self._admit_master(request.fence).slot
        sync(part_path(Path(request.folder), slot))
        return pb.FlushReply()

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
            size = blocks.layout.size
            return LaneState(fence.generation, blocks.outlet(memory[:size]), floats(memory[size:]))

    def exchange(self, lane: LaneState, request: pb.Exchange) -> pb.Reply:
        """Take a push, all of which has arrived, and bring the lane's weights up to date."""
        with self._lock:
            loaded = self._admit(lane.generation, request.term)
            push = request.push if request.HasField("push") else None
            if push and len(push.present) != len(loaded.blocks.layout.counts):
                raise RefusedError("the push is for a model with other tensors")
            if loaded.staging:
                self._sync_exchange(loaded, loaded.staging, lane, request, push)
            elif push and not loaded.ledger.has(push):
                _apply(loaded, push, lane)
            return pb.Reply(
                step=loaded.ledger.steps,
                complete=loaded.staging is not None and loaded.staging.complete,
                changed=loaded.blocks.refresh(lane.outlet),
                loss=loaded.ledger.mean("train_loss"),
            )

    def _sync_exchange(
        self,
        loaded: _Loaded,
        staging: Staging,
        lane: LaneState,
        request: pb.Exchange,
        push: pb.Push | None,
    ) -> None:
        ledger, step = loaded.ledger, request.step
        self._catch_up(loaded, step, lane.outlet)
        if push and not ledger.has(push):
            if (push.epoch, push.task, push.index) not in staging.batches:
                raise RefusedError(f"the batch is not part of step {ledger.steps}")
            staging.add(push, lane.gradients)
            if staging.complete:
                self._lock.notify_all()
                if loaded.slots == 1:  # so it is complete everywhere
                    self._catch_up(loaded, step + 1, lane.outlet)
        if request.wait:
            self._lock.wait_for(
                lambda: staging.complete or ledger.steps > step or self._loaded is not loaded,
                _WAIT_SECONDS,
            )
            self._admit(lane.generation, request.term)

    def _catch_up(self, loaded: _Loaded, step: int, outlet: Outlet | None) -> None:
        """Apply the staged step if the caller is past it, and so has seen it complete everywhere."""
        staging, ledger = loaded.staging, loaded.ledger
        if staging and step > ledger.steps:
            if step > ledger.steps + 1 or not staging.complete:
                raise RefusedError(f"step {ledger.steps} is not complete")
            outlet = outlet or loaded.blocks.outlet(lazy_memory(loaded.blocks.layout.size))
            ledger.add_step(staging.apply(outlet))
            staging.begin(loaded.plan.batches_of(ledger.steps))

    def _check_addressee(self, fence: pb.Fence) -> None:
        if fence.shard != self._id:
            raise RefusedError("another process now has this address")

    def _admit_master(self, fence: pb.Fence) -> _Loaded:
        self._check_addressee(fence)
        return self._admit(fence.generation, fence.term)

    def _admit(self, generation: int, term: int) -> _Loaded:
        if generation != self._generation or term != self._term or not self._loaded:
            raise RefusedError(f"the shard is in generation {self._generation}, term {self._term}")
        return self._loaded


def _load(request: pb.LoadRequest) -> _Loaded:
    folder = Path(request.checkpoint)
    manifest = read_manifest(folder)
    plan = Plan(manifest.spec, manifest.plan)
    blocks = Blocks(manifest.spec, request.slot, request.slots)
    blocks.load(Parts(folder, manifest))
    ledger = Ledger(plan, manifest.ledger)
    staging = Staging(blocks, plan.batches_of(ledger.steps)) if plan.sync else None
    log.info("holds slot %d of %d from step %d", request.slot + 1, request.slots, ledger.steps)
    return _Loaded(request.slot, request.slots, plan, blocks, ledger, staging)


def _apply(loaded: _Loaded, push: pb.Push, lane: LaneState) -> None:
    if not loaded.ledger.is_next(push):
        raise RefusedError("the batch is out of order")
    blocks, present = loaded.blocks, push.present
    blocks.update(blocks.mask(present), lane.gradients, 1.0, lane.outlet)
    if buffers := blocks.buffer_values(present, lane.gradients):
        blocks.merge_buffers([(push.records, buffers)])
    loaded.ledger.add_step((push,))


def _ledger_reply(loaded: _Loaded) -> pb.LedgerReply:
    staged = loaded.staging.tasks if loaded.staging else []
    return pb.LedgerReply(ledger=loaded.ledger.state(), staged=staged)
