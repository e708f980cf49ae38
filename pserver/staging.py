"""The gradients of a sync step that has not been applied yet."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shoal.data.plan import BatchId
from shoal.lane.headers import Push
from shoal.pserver.dense.blocks import Blocks, BufferChanges, floats
from shoal.pserver.optim.kernels import Mask
from shoal.tensors.blocks import lazy_memory
from shoal.tensors.row_kernels import summed
from shoal.tensors.rows import Rows
from shoal.update_rules.rule import Floats


class Arrived(NamedTuple):
    push: Push
    buffers: BufferChanges
    rows: Sequence[Rows]


class Staging:
    """Sums gradients in task order, each by its weight. One that comes early is kept aside."""

    def __init__(self, blocks: Blocks, batches: list[BatchId]) -> None:
        self._blocks = blocks
        self.total = self._new_memory()
        self._spare: list[Floats] = []
        self.begin(batches)

    def begin(self, batches: list[BatchId]) -> None:
        self.batches = batches
        self._arrived: dict[int, Arrived] = {}
        self._early: dict[int, Floats] = {}
        self._summed = 0
        self.clip = 0.0  # the largest norm of the step's mean gradient, if it has one
        self.begun = self._no_tensors()

    @property
    def complete(self) -> bool:
        return self._summed == len(self.batches)

    @property
    def tasks(self) -> list[int]:
        return sorted(self._arrived)

    def add(self, push: Push, gradients: Floats, rows: Sequence[Rows]) -> None:
        """The push must be of this step. The first for a batch wins."""
        if push.task in self._arrived:
            return
        blocks = self._blocks
        buffers = blocks.buffer_changes(push.present, gradients)
        self._arrived[push.task] = Arrived(push, buffers, rows)
        if push.task != self.batches[self._summed].task:
            aside = self._spare.pop() if self._spare else self._new_memory()
            blocks.accumulate(blocks.mask(push.present), gradients, 1.0, self._no_tensors(), aside)
            self._early[push.task] = aside
            return
        self._sum(push, gradients)
        while not self.complete and (task := self.batches[self._summed].task) in self._early:
            self._spare.append(self._early.pop(task))
            self._sum(self._arrived[task].push, self._spare[-1])

    def arrived(self) -> list[Arrived]:
        """The complete step's batches, in task order."""
        return [self._arrived[batch.task] for batch in self.batches]

    def summed_rows(self) -> list[Rows]:
        parts, weights = defaultdict(list), defaultdict(list)
        for push, _, rows in self.arrived():
            for each in rows:
                parts[each.table, each.number].append(each)
                weights[each.table, each.number].append(float(push.weight or push.records))
        return list(map(summed, parts.values(), weights.values()))

    def _sum(self, push: Push, gradients: Floats) -> None:
        mask = self._blocks.mask(push.present)
        self._blocks.accumulate(
            mask, gradients, float(push.weight or push.records), self.begun, self.total
        )
        self._summed += 1
        self.clip = self.clip or push.clip

    def _new_memory(self) -> Floats:
        return floats(lazy_memory(self._blocks.layout.size))

    def _no_tensors(self) -> Mask:
        return np.zeros(len(self._blocks.layout.counts), np.uint8)
