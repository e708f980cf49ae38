"""The model average of a shard's blocks."""

from collections.abc import Iterator

import numpy as np

from shoal.checkpoint.average import AVERAGE, CURRENT, PREVIOUS, average_fields, average_of
from shoal.checkpoint.parts import Parts, Run
from shoal.proto.job_pb2 import Manifest
from shoal.pserver.dense import kernels
from shoal.pserver.dense.blocks import Blocks
from shoal.update_rules.rule import Floats

_LEAST_WINDOW = 10_000  # Paddle's


class Average:
    def __init__(self, manifest: Manifest, parts: Parts, blocks: Blocks) -> None:
        self._options = manifest.spec.averaging
        self.counts = manifest.ledger.averaged
        self._weights = blocks.trained()
        dtypes = average_fields(self._options)
        self._fields = {
            number: {field: np.zeros(weights.size, dtype) for field, dtype in dtypes.items()}
            for number, weights in self._weights.items()
        }
        self.runs: list[Run] = []  # what a checkpoint holds
        for number, fields in self._fields.items():
            name = manifest.spec.tensors[(piece := blocks.pieces[number]).tensor].name
            for field, values in fields.items():
                parts.read(name, field, piece.start, values)
                self.runs.append(Run(name, field, piece.start, values))

    def add_step(self, step: int, epoch_steps: int) -> None:
        """Take in the weights after the job's `step`th step."""
        counts, exponential = self.counts, self._options.HasField("decay")
        counts.current += 1
        turn = not exponential and counts.current >= self._window(step, epoch_steps)
        for number, weights in self._weights.items():
            fields = self._fields[number]
            if exponential:
                weight = 1.0 if counts.current == 1 else 1 - self._options.decay
                kernels.move_toward(fields[AVERAGE], weights, weight)
            else:
                kernels.add_to(fields[CURRENT], weights)
            if turn:
                fields[PREVIOUS][:] = fields[CURRENT]
                fields[CURRENT].fill(0)
        if turn:
            counts.previous, counts.current = counts.current, 0

    def values(self) -> Iterator[tuple[int, Floats]]:
        for number, weights in self._weights.items():
            yield number, average_of(weights, self._fields[number], self.counts)

    def _window(self, step: int, epoch_steps: int) -> int:
        """The steps that the current sum must have before it becomes the previous one."""
        least = min(_LEAST_WINDOW, epoch_steps) if step > epoch_steps else _LEAST_WINDOW
        wanted = max(least, int(step * self._options.average_window))
        return min(wanted, self._options.max_average_window)
