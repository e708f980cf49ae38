"""The trainer's copy of the model, whose parameters are views of the lanes' memory on a CPU."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import google_crc32c
import numpy as np
import torch
from msgspec import Struct
from torch import clear_autocast_cache, nn

from shoal.checkpoint.parts import STEP, WEIGHT, Run, write_part
from shoal.checkpoint.weights import Weights
from shoal.errors import ShoalError
from shoal.lane.payload import Lent
from shoal.proto import job_pb2
from shoal.tensors.blocks import BLOCK, Layout
from shoal.tensors.rows import Rows
from shoal.trainer.failures import NonFiniteError
from shoal.trainer.model import devices
from shoal.trainer.model.optimizers import Optimizers
from shoal.trainer.model.sparse import as_rows
from shoal.trainer.model.tables import Tables
from shoal.trainer.model.tensors import list_tensors
from shoal.trainer.private_apis import version_of
from shoal.update_rules.registry import rule_of

# A parameter's number, itself, its version, its address and, in an audit, its checksum.
_Mark = tuple[int, torch.Tensor, int, int, int | None]


class Gradients(Struct):
    """What a push carries. Dense gradients are in the lanes' memory, unless they are lent."""

    present: bytes  # a byte for each tensor: whether it has a gradient or a new value
    rows: Sequence[Rows] = ()
    lent: Lent | None = None


class Replica:
    def __init__(self, model: nn.Module, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        self._places = list_tensors(model, optimizers)
        self.tensors = [place.described for place in self._places]
        self.tables = Tables(model, optimizers)
        self._layout = Layout(self.tensors)
        numbered = list(enumerate(self._places))
        self._buffers = [(n, place) for n, place in numbered if place.described.buffer]
        self._parameters = {n: place.get() for n, place in numbered if not place.described.buffer}
        self._trained = [
            (n, p) for n, p in self._parameters.items() if self.tensors[n].HasField("group")
        ]
        self._rows_only = {n for n, _ in self._trained if not rule_of(self._group(n)).update}
        self._copied = {
            n: p for n, p in self._parameters.items() if not devices.computes_in_place(p.device)
        }
        self._pinned = ExitStack()
        self.nothing = Gradients(bytes(len(self.tensors)))
        # Views of the lanes' memory, by tensor.
        self._weights: list[torch.Tensor] = []
        self._outgoing: list[torch.Tensor] = []
        self._all_outgoing = torch.empty(0)  # the trained tensors' part of those, in one piece
        self._addresses = range(0)  # of the lanes' memory
        self._marks: list[_Mark] = []
        self.audited = False  # the marks include the values
        self._batches, self._next_audit = 0, 1

    def write_initial(self, folder: Path) -> job_pb2.Part:
        return write_part(folder, 0, self._initial_runs())

    def bind(self, memory: memoryview) -> None:
        raw, size = torch.frombuffer(memory, dtype=torch.uint8), self._layout.size
        self._addresses = range(raw.data_ptr(), raw.data_ptr() + len(raw))
        self._pinned.close()
        if gpus := [parameter.device for parameter in self._copied.values() if parameter.is_cuda]:
            devices.pin(raw, gpus[0], self._pinned)
        self._weights, self._outgoing = self._views(raw[:size]), self._views(raw[size:])
        self._all_outgoing = raw[size : size + self._layout.trained_size].view(torch.float32)
        for view, place in zip(self._weights, self._places, strict=True):
            view.copy_(place.get().detach())
        for number, parameter in self._parameters.items():
            if number not in self._copied:
                parameter.data = self._weights[number]
        self._mark(audited=False)

    def take_weights(self, changed: Sequence[bytes]) -> None:
        for number, parameter in self._copied.items():
            if any(mask[number] for mask in changed):
                parameter.data.copy_(self._weights[number])
        clear_autocast_cache()  # an autocast around the whole loop would keep old casts

    def begin_batch(self) -> None:
        """Only an audit shows a change through `.data`.

        It reads all weights, which is too slow for every batch, but a loop does the same in each.
        """
        if self._buffers:
            self._restore_buffers()
        self._batches += 1
        if self._batches == self._next_audit:
            self._next_audit *= 2
            self._mark(audited=True)

    def begin_call(self, *, audited: bool) -> None:
        self._restore_buffers()
        if audited:
            self._mark(audited=True)

    def after_push(self, *, connected: bool) -> None:
        """Go on with an audit, unless a shard that failed to answer may still be writing."""
        if self.audited:
            self._mark(audited=connected)

    def end(self) -> None:
        try:
            self.check_untouched()
        finally:
            if self.audited:
                self._mark(audited=False)

    def check_untouched(self) -> None:
        for number, parameter, version, address, checksum in self._marks:
            if (
                version_of(parameter) != version
                or parameter.data_ptr() != address
                or (checksum is not None and _checksum(parameter) != checksum)
            ):
                self._check_only_moved(number)

    def clip(self, most: float) -> None:
        """As clip_grad_norm_, which cannot take sparse gradients."""
        gradients = self.tables.gradients()
        for _, parameter in self._trained:
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse:
                    parameter.grad = gradient = gradient.coalesce()
                gradients.append(gradient.values() if gradient.is_sparse else gradient)
        if gradients:
            norms = [torch.linalg.vector_norm(g).to(gradients[0].device) for g in gradients]
            scale = (most / (torch.linalg.vector_norm(torch.stack(norms)) + 1e-6)).clamp(max=1.0)
            for gradient in gradients:
                gradient.detach().mul_(scale.to(gradient.device))

    def collect(self, lend: bool) -> Gradients:
        """Put the batch's gradients and changed buffers in the lanes. Raises NonFiniteError."""
        present, sparse, lent = bytearray(self.nothing.present), [], {}
        for number, parameter in self._trained:
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse or number in self._rows_only:
                    name = self.tensors[number].name
                    if rows := as_rows(name, number, gradient, self._group(number)):
                        sparse.append(rows)
                        continue
                    gradient = gradient.to_dense()
                if lend and self._can_lend(gradient):
                    lent[number] = gradient.numpy(force=True).reshape(-1)
                else:
                    self._outgoing[number].copy_(
                        gradient.detach() if gradient.requires_grad else gradient
                    )
                present[number] = 1
        # One pass over all gradients is quickest, unless most of that memory is never used.
        if sparse or lent or not math.isfinite(self._all_outgoing.sum()):
            self._find_non_finite(present, lent)
        for number, place in self._buffers:
            present[number] = self._collect_buffer(number, place.get().detach().cpu())
        return Gradients(bytes(present), sparse + self.tables.collect(), lent)

    def clear(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None
        self.tables.clear()

    def release(self) -> None:
        """Give the parameters memory of their own again."""
        if self._weights:
            self._restore_buffers()
            for number, parameter in self._parameters.items():
                if number not in self._copied:
                    parameter.data = parameter.data.clone()
            self._pinned.close()
            self._weights, self._outgoing, self._all_outgoing = [], [], torch.empty(0)

    def load(self, weights: Weights, *, optimizer_state: bool) -> None:
        self.tables.load(weights)
        for place in self._places:
            described, tensor = place.described, place.get()
            _assign(tensor, torch.from_numpy(weights.read(described.name)))
            if optimizer_state and described.HasField("group"):
                self._optimizers.set_state(tensor, *weights.optimizer_state(described))

    def _group(self, number: int) -> job_pb2.Group:
        return self._optimizers.groups[self.tensors[number].group]

    def _check_only_moved(self, number: int) -> None:
        """A copy may move and keep its values, as in an RNN's flatten_parameters() on a GPU."""
        parameter, name = self._parameters[number], self.tensors[number].name
        if number not in self._copied or not torch.equal(parameter.cpu(), self._weights[number]):
            raise ShoalError(
                f"The parameter {name!r} was changed in place during the job, which the shards "
                "would undo. Change weights before the job, or through their gradients."
            )
        self._marks = [self._mark_of(number) if m[0] == number else m for m in self._marks]

    def _restore_buffers(self) -> None:
        for number, place in self._buffers:
            _assign(place.get(), self._weights[number])

    def _mark(self, *, audited: bool) -> None:
        self.audited = audited
        self._marks = [self._mark_of(number) for number in self._parameters]

    def _mark_of(self, number: int) -> _Mark:
        parameter = self._parameters[number]
        checksum = _checksum(parameter) if self.audited else None
        return number, parameter, version_of(parameter), parameter.data_ptr(), checksum

    def _initial_runs(self) -> Iterator[Run]:
        yield from self.tables.initial_runs()
        for place in self._places:
            name, fields = place.described.name, {WEIGHT: place.get()}
            if place.described.HasField("group"):
                steps, state = self._optimizers.state_of(place.get())
                fields |= state
                yield Run(name, STEP, 0, np.array([steps], np.int64))
            for field, tensor in fields.items():
                yield Run(name, field, 0, tensor.detach().cpu().reshape(-1).numpy())

    def _views(self, raw: torch.Tensor) -> list[torch.Tensor]:
        layout, views = self._layout, []
        for number, tensor in enumerate(self.tensors):
            start = layout.offsets[number]
            own = raw[start : start + layout.counts[number] * layout.dtypes[number].itemsize]
            # By way of numpy each view gets a storage of its own size, so that saving or copying
            # one tensor does not take all the lanes' memory along.
            views.append(torch.from_numpy(own.numpy().view(tensor.dtype).reshape(tensor.shape)))
        return views

    def _can_lend(self, gradient: torch.Tensor) -> bool:
        """Small ones travel faster together. A view of the weights would change on its way."""
        return (
            gradient.numel() >= BLOCK
            and type(gradient) is torch.Tensor
            and gradient.is_cpu
            and gradient.dtype == torch.float32
            and gradient.is_contiguous()
            and gradient.data_ptr() not in self._addresses
        )

    def _find_non_finite(self, present: bytearray, lent: Lent) -> None:
        """Raise for the first one. A sum of large but finite gradients can overflow too."""
        for number, _ in self._trained:
            gradient = torch.from_numpy(lent[number]) if number in lent else self._outgoing[number]
            if present[number] and not math.isfinite(gradient.sum()):
                if gradient.isfinite().all():
                    continue
                self._outgoing[number].zero_()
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


def _checksum(tensor: torch.Tensor) -> int:
    values = tensor.detach().cpu().contiguous().numpy()
    return int(google_crc32c.value(values.reshape(-1).view(np.uint8)))


def _assign(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Only a change is written, since a buffer may be a view that cannot be written to."""
    if not torch.equal(tensor.cpu(), values):
        tensor.detach().copy_(values)
