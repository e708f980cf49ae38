"""The trainer's copy of the model, whose parameters are views of the lanes' memory."""

import math
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

from shoal.checkpoint.parts import STEP, WEIGHT, Parts, Run, write_part
from shoal.cluster.layout import Layout
from shoal.cluster.spec import state_names
from shoal.errors import ShoalError
from shoal.files import sync
from shoal.proto import job_pb2
from shoal.trainer.optimizers import Optimizers
from shoal.trainer.tensors import list_tensors


class NonFiniteError(Exception):
    """Its argument says which tensor."""


class Replica:
    def __init__(self, model: nn.Module, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        self._places = list_tensors(model, optimizers)
        self.tensors = [place.described for place in self._places]
        self._layout = Layout(self.tensors)
        numbered = list(enumerate(self._places))
        self._buffers = [(n, place) for n, place in numbered if place.described.buffer]
        self._parameters = {n: place.get() for n, place in numbered if not place.described.buffer}
        self._trained = [
            (n, p) for n, p in self._parameters.items() if self.tensors[n].HasField("group")
        ]
        self.nothing = bytes(len(self.tensors))
        # Views of the lanes' memory, by tensor.
        self._weights: list[torch.Tensor] = []
        self._outgoing: list[torch.Tensor] = []
        self._gradients = torch.empty(0)
        self._marks: list[tuple[int, int, int]] = []
        self._values_marked = False

    def write_initial(self, folder: Path) -> job_pb2.Part:
        part = write_part(folder, 0, self._initial_runs())
        sync(folder / part.file)
        return part

    def bind(self, memory: memoryview) -> None:
        raw, size = torch.frombuffer(memory, dtype=torch.uint8), self._layout.size
        self._weights, self._outgoing = self._views(raw[:size]), self._views(raw[size:])
        self._gradients = raw[size : size + self._layout.trained_size].view(torch.float32)
        for view, place in zip(self._weights, self._places, strict=True):
            view.copy_(place.get().detach())
        for number, parameter in self._parameters.items():
            parameter.data = self._weights[number]
        self.mark()

    def begin_batch(self) -> None:
        """Start from the shards' copy of each buffer."""
        for number, place in self._buffers:
            if not torch.equal(buffer := place.get(), self._weights[number]):
                buffer.detach().copy_(self._weights[number])

    def mark(self, *, values: bool = False) -> None:
        """Note the parameters for `check_untouched`. Only `values` shows a change through `.data`."""
        self._values_marked = values
        self._marks = self._current_marks()

    def check_untouched(self) -> None:
        if (marks := self._current_marks()) != self._marks:
            pairs = zip(self._parameters, marks, self._marks, strict=True)
            name = next(self.tensors[number].name for number, new, old in pairs if new != old)
            raise ShoalError(
                f"The parameter {name!r} was changed in place during the job, which the shards would "
                "undo. Change weights before the job, or through their gradients."
            )

    def collect(self) -> bytes:
        """Put the batch's gradients and changed buffers in the lanes, and say which there are."""
        present = bytearray(self.nothing)
        for number, parameter in self._trained:
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse:
                    raise ShoalError(
                        f"{self.tensors[number].name!r} has a sparse gradient, which the shards cannot "
                        "apply. Create its embedding with sparse=False."
                    )
                self._outgoing[number].copy_(
                    gradient.detach() if gradient.requires_grad else gradient
                )
                present[number] = 1
        if not math.isfinite(self._gradients.sum()):
            self._find_non_finite()
        for number, place in self._buffers:
            present[number] = self._collect_buffer(number, place.get().detach())
        return bytes(present)

    def clear(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def release(self) -> None:
        """Give the parameters memory of their own again."""
        if self._weights:
            self.begin_batch()
            for parameter in self._parameters.values():
                parameter.data = parameter.data.clone()
            self._weights, self._outgoing, self._gradients = [], [], torch.empty(0)

    def load(self, parts: Parts, spec: job_pb2.Spec, *, optimizer_state: bool) -> None:
        for place in self._places:
            described, tensor = place.described, place.get()
            if not torch.equal(tensor, stored := torch.from_numpy(parts.tensor(described))):
                tensor.detach().copy_(stored)
            if optimizer_state and (names := state_names(spec, described)):
                state = {name: torch.from_numpy(parts.tensor(described, name)) for name in names}
                self._optimizers.set_state(tensor, parts.steps(described.name), state)

    def _initial_runs(self) -> Iterator[Run]:
        for place in self._places:
            name, fields = place.described.name, {WEIGHT: place.get()}
            if place.described.HasField("group"):
                steps, state = self._optimizers.state_of(place.get())
                fields |= state
                yield Run(name, STEP, 0, np.array([steps], np.int64))
            for field, tensor in fields.items():
                yield Run(name, field, 0, tensor.detach().reshape(-1).numpy())

    def _views(self, raw: torch.Tensor) -> list[torch.Tensor]:
        layout, views = self._layout, []
        for number, tensor in enumerate(self.tensors):
            start = layout.offsets[number]
            own = raw[start : start + layout.counts[number] * layout.dtypes[number].itemsize]
            # By way of numpy each view gets a storage of its own size, so that saving or copying
            # one tensor does not take all the lanes' memory along.
            views.append(torch.from_numpy(own.numpy().view(tensor.dtype).reshape(tensor.shape)))
        return views

    def _current_marks(self) -> list[tuple[int, int, int]]:
        deep, weights = self._values_marked, self._weights
        return [
            (p._version, p.data_ptr(), zlib.crc32(weights[number].numpy().data) if deep else 0)
            for number, p in self._parameters.items()
        ]

    def _find_non_finite(self) -> None:
        """Raise for the first one. A sum of large but finite gradients can overflow too."""
        for number, _ in self._trained:
            if not self._outgoing[number].isfinite().all():
                self._gradients.zero_()
                raise NonFiniteError(f"the gradient of {self.tensors[number].name!r} is not finite")

    def _collect_buffer(self, number: int, buffer: torch.Tensor) -> bool:
        before, out, name = self._weights[number], self._outgoing[number], self.tensors[number].name
        if buffer.shape != before.shape or buffer.dtype != before.dtype:
            raise ShoalError(
                f"The buffer {name!r} changed its shape or dtype during the job. If it is only a "
                "cache, register it with persistent=False."
            )
        if torch.equal(buffer, before):
            return False
        if buffer.is_floating_point():
            if (before.isfinite() & ~buffer.isfinite()).any():
                raise NonFiniteError(f"the buffer {name!r} is not finite")
            out.copy_(buffer)
        else:
            out.copy_(buffer if buffer.dtype == torch.bool else buffer - before)
        return True
