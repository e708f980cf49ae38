"""Sparse gradients of dense tensors, and a log of the rows that they changed, for the lanes."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from shoal.checkpoint.parts import WEIGHT
from shoal.proto import job_pb2
from shoal.pserver.dense.blocks import Blocks, WeightBuffer
from shoal.pserver.optim.kernels import padded, row_kernel
from shoal.tensors.row_kernels import copy_rows
from shoal.tensors.rows import Ids, Rows
from shoal.update_rules.registry import rule_of
from shoal.update_rules.rule import Floats, Options

_MOST_LOGGED_STEPS = 1024


@dataclass
class _Log:
    """The ids of a piece's last updates, up to the one that it counts as `step`."""

    width: int
    step: int
    updates: deque[Ids] = field(default_factory=deque)
    rows: int = 0


class SparseUpdates:
    def __init__(self, spec: job_pb2.Spec, blocks: Blocks) -> None:
        self._spec, self._blocks = spec, blocks
        self._numbers = {piece.tensor: number for number, piece in enumerate(blocks.pieces)}
        self._logs: dict[int, _Log] = {}

    def fits(self, gradient: Rows) -> bool:
        if gradient.number not in self._numbers:
            return False
        tensor, width = self._spec.tensors[gradient.number], gradient.values.shape[1]
        if not tensor.HasField("group") or list(tensor.shape[1:]) != [width]:
            return False
        ids = gradient.ids
        in_range = not ids.size or 0 <= ids[0] <= ids[-1] < tensor.shape[0]
        in_order = bool(in_range and (ids[1:] > ids[:-1]).all())
        return in_order and bool(rule_of(self._spec.groups[tensor.group]).update_row)

    def update(self, gradient: Rows, divisor: float, options: Options) -> None:
        blocks, number = self._blocks, self._numbers[gradient.number]
        weights, *state = blocks.fields[number].values()
        log, step = self._logs.get(number), int(blocks.steps[number])
        if not log or log.step != step:  # a dense update has come between
            log = self._logs[number] = _Log(gradient.values.shape[1], step)
        blocks.steps[number] = log.step = step + 1
        group, starts = self._spec.tensors[gradient.number].group, self._starts(gradient)
        update = row_kernel(rule_of(self._spec.groups[group]))
        held = weights, starts, padded(state), starts, log.width
        update(options[group], log.step, divisor, gradient.values, *held)
        log.updates.append(gradient.ids)
        log.rows += len(gradient.ids)
        # Beyond that, the whole piece is as cheap to send.
        while log.rows * log.width > weights.size or len(log.updates) > _MOST_LOGGED_STEPS:
            log.rows -= len(log.updates.popleft())

    def add_to(self, total: Floats, gradient: Rows) -> None:
        """For a sync step in which other batches have a dense gradient. `total` is as a lane's."""
        piece = self._blocks.pieces[self._numbers[gradient.number]]
        flat = total[piece.offset // 4 :][: piece.stop - piece.start]
        values, starts = np.zeros_like(gradient.values), self._starts(gradient)
        copy_rows(flat, starts, values, True)
        copy_rows(flat, starts, values + gradient.values, False)

    def refresh(self, buffer: WeightBuffer) -> list[Rows]:
        """The rows that bring a lane's pieces up to date, where the log reaches back that far."""
        blocks, changed = self._blocks, []
        for number, log in self._logs.items():
            missed = log.step - buffer.seen[number]
            if log.step == blocks.steps[number] and 0 < missed <= len(log.updates):
                ids = np.concatenate([log.updates[-back] for back in range(1, missed + 1)])
                values = np.zeros((len(ids), log.width), np.float32)
                changed.append(rows := Rows(False, blocks.pieces[number].tensor, ids, values))
                copy_rows(blocks.fields[number][WEIGHT], self._starts(rows), values, True)
                buffer.seen[number] = log.step
        return changed

    def _starts(self, rows: Rows) -> Ids:
        width: int = rows.values.shape[1]
        return rows.ids * width - self._blocks.pieces[self._numbers[rows.number]].start
