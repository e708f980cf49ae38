"""All that a shard holds in one generation, and how a step changes it."""

import time
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from shoal.checkpoint.manifest import read_manifest
from shoal.checkpoint.parts import Parts, write_part
from shoal.data.plan import Plan
from shoal.proto import job_pb2
from shoal.proto import pserver_pb2 as pb
from shoal.pserver.average import Average
from shoal.pserver.blocks import Blocks, Outlet
from shoal.pserver.kernels import Floats
from shoal.pserver.ledger import Ledger
from shoal.pserver.options import OptionTables
from shoal.pserver.staging import Staging


class Holding:
    def __init__(self, checkpoint: Path, slot: int, slots: int) -> None:
        manifest = read_manifest(checkpoint)
        spec, parts = manifest.spec, Parts(checkpoint, manifest)
        self.slot, self.slots = slot, slots
        self._plan = plan = Plan(spec, manifest.plan)
        self._options = OptionTables(spec.groups)
        self.blocks = Blocks(spec, slot, slots)
        self.blocks.load(parts)
        self._average: Average | None = None
        if spec.HasField("averaging"):
            self._average = Average(manifest, self.blocks, plan.epoch_steps)
            self._average.load(parts)
        self.ledger = Ledger(plan, manifest.ledger)
        self.ledger.windows.since = time.monotonic()
        batches = plan.batches_of(self.ledger.steps)
        self.staging = Staging(self.blocks, batches) if plan.sync else None

    def fits(self, push: pb.Push) -> bool:
        return len(push.present) == len(self.blocks.layout.counts) and self._options.fits(push)

    def apply_push(self, push: pb.Push, gradients: Floats, outlet: Outlet) -> None:
        blocks, present = self.blocks, push.present
        blocks.update(blocks.mask(present), gradients, 1.0, self._options.of(push), outlet)
        if buffers := blocks.buffer_values(present, gradients):
            blocks.merge_buffers([(push.records, buffers)])
        self._end_step((push,))

    def apply_staged(self, outlet: Outlet) -> None:
        assert self.staging
        self._end_step(self.staging.apply(self._options, outlet))
        self.staging.begin(self._plan.batches_of(self.ledger.steps))

    def refresh(self, outlet: Outlet, averaged: bool) -> bytes:
        if averaged and self._average:
            return self.blocks.substitute(outlet, self._average.values())
        return self.blocks.refresh(outlet)

    def state(self) -> job_pb2.Ledger:
        state = self.ledger.state()
        if self._average:
            state.averaged.CopyFrom(self._average.counts)
        return state

    def write(self, folder: Path) -> job_pb2.Part:
        runs = chain(self.blocks.runs(), self._average.runs() if self._average else ())
        return write_part(folder, self.slot, runs)

    def _end_step(self, pushes: Sequence[pb.Push]) -> None:
        self.ledger.add_step(pushes, time.monotonic())
        if self._average:
            self._average.add_step(self.ledger.steps)
