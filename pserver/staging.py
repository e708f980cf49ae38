"""The gradients of a sync step that has not been applied yet."""

import numpy as np

from shoal.cluster.layout import lazy_memory
from shoal.data.plan import BatchId
from shoal.proto import pserver_pb2
from shoal.pserver.blocks import Blocks, BufferValues, Outlet, floats
from shoal.pserver.kernels import Floats, Mask
from shoal.pserver.options import OptionTables


class Staging:
    """Sums gradients in task order, weighted by records. One that comes early is kept aside."""

    def __init__(self, blocks: Blocks, batches: list[BatchId]) -> None:
        self._blocks = blocks
        self._total = self._new_memory()
        self._spare: list[Floats] = []
        self.begin(batches)

    def begin(self, batches: list[BatchId]) -> None:
        self.batches = batches
        self._arrived: dict[int, tuple[pserver_pb2.Push, BufferValues]] = {}
        self._early: dict[int, Floats] = {}
        self._summed = 0
        self._begun = self._no_tensors()

    @property
    def complete(self) -> bool:
        return self._summed == len(self.batches)

    @property
    def tasks(self) -> list[int]:
        return sorted(self._arrived)

    def add(self, push: pserver_pb2.Push, gradients: Floats) -> None:
        """The push must be of this step. The first for a batch wins."""
        if push.task in self._arrived:
            return
        blocks = self._blocks
        self._arrived[push.task] = push, blocks.buffer_values(push.present, gradients)
        if push.task != self.batches[self._summed].task:
            aside = self._spare.pop() if self._spare else self._new_memory()
            blocks.accumulate(blocks.mask(push.present), gradients, 1.0, self._no_tensors(), aside)
            self._early[push.task] = aside
            return
        self._sum(push, gradients)
        while not self.complete and (task := self.batches[self._summed].task) in self._early:
            self._spare.append(self._early.pop(task))
            self._sum(self._arrived[task][0], self._spare[-1])

    def apply(self, options: OptionTables, outlet: Outlet) -> list[pserver_pb2.Push]:
        """Apply the complete step, and return its pushes in task order."""
        arrived = [self._arrived[batch.task] for batch in self.batches]
        if records := sum(push.records for push, _ in arrived):
            table = options.of(next(push for push, _ in arrived if push.records))
            self._blocks.update(self._begun, self._total, float(records), table, outlet)
            self._blocks.merge_buffers([(push.records, values) for push, values in arrived])
        return [push for push, _ in arrived]

    def _sum(self, push: pserver_pb2.Push, gradients: Floats) -> None:
        mask = self._blocks.mask(push.present)
        self._blocks.accumulate(mask, gradients, float(push.records), self._begun, self._total)
        self._summed += 1

    def _new_memory(self) -> Floats:
        return floats(lazy_memory(self._blocks.layout.size))

    def _no_tensors(self) -> Mask:
        return np.zeros(len(self._blocks.layout.counts), np.uint8)
