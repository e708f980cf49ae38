"""The trainer's copy of the model, whose parameters are views of the lanes' memory on a CPU."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from msgspec import Struct
from torch import clear_autocast_cache, nn

from shoal.checkpoint.parts import STEP, WEIGHT, Run, write_part
from shoal.checkpoint.weights import Weights
from shoal.errors import ShoalError
from shoal.files import Location
from shoal.lane.headers import Merge
from shoal.lane.payload import Lent
from shoal.proto import job_pb2
from shoal.tensors.blocks import BLOCK, Layout, is_frozen
from shoal.tensors.rows import Rows
from shoal.trainer.arrays import as_array, assign, checksum, from_array
from shoal.trainer.failures import NonFiniteError
from shoal.trainer.model import devices
from shoal.trainer.model.buffers import Buffers
from shoal.trainer.model.frozen import FrozenWeights
from shoal.trainer.model.sparse import as_rows, takes_only_rows
from shoal.trainer.model.tables import Tables
from shoal.trainer.model.tensors import Place, list_tensors, not_float32
from shoal.trainer.optim.optimizers import Optimizers
from shoal.trainer.private_apis import version_of

# A parameter's number, itself, its version, its address and, in an audit, its checksum.
_Mark = tuple[int, torch.Tensor, int, int, int | None]


class Gradients(Struct):
    """What a push carries. Dense gradients are in the lanes' memory, unless they are lent."""

    present: bytes  # a byte for each tensor: whether it has a gradient or a new value
    rows: Sequence[Rows] = ()
    lent: Lent | None = None


class Replica:
    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizers,
        buffer_merge: Mapping[str, Merge],
        batches_per_step: int,
    ) -> None:
        self._optimizers = optimizers
        self._places = self._list_places(model)
        self.tensors = [place.described for place in self._places]
        self.tables = Tables(model, optimizers)
        self._layout = Layout(self.tensors)
        numbered = list(enumerate(self._places))
        self._buffers = [(n, place) for n, place in numbered if place.described.buffer]
        self._parameters = {n: place.get() for n, place in numbered if not place.described.buffer}
        self._trained = [
            (n, p) for n, p in self._parameters.items() if self.tensors[n].HasField("group")
        ]
        self._merger = Buffers(
            [p for _, p in self._buffers], buffer_merge, merged=batches_per_step > 1
        )
        self._shared = [(n, place) for n, place in numbered if not is_frozen(place.described)]
        self.frozen = FrozenWeights([place for place in self._places if is_frozen(place.described)])
        self._frozen_checksums: dict[int, int] = {}
        # An optimizer has these, but their dtype keeps them frozen.
        self._untrainable = [
            (self.tensors[n], p)
            for n, p in self._parameters.items()
            if is_frozen(self.tensors[n]) and optimizers.owner_of(p)
        ]
        self._rows_only = {n for n, _ in self._trained if takes_only_rows(self._group(n))}
        self._copied = {
            n: p
            for n, p in self._trained
            if not (devices.computes_in_place(p.device) and p.is_contiguous())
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

    def write_initial(self, folder: Location) -> job_pb2.Part:
        return write_part(folder, 0, self._initial_runs())

    def bind(self, memory: memoryview) -> None:
        raw, size = torch.frombuffer(memory, dtype=torch.uint8), self._layout.size
        self._addresses = range(raw.data_ptr(), raw.data_ptr() + len(raw))
        self._pinned.close()
        if gpus := [parameter.device for parameter in self._copied.values() if parameter.is_cuda]:
            devices.pin(raw, gpus[0], self._pinned)
        self._weights, self._outgoing = self._views(raw[:size]), self._views(raw[size:])
        self._all_outgoing = raw[size : size + self._layout.trained_size].view(torch.float32)
        for number, place in self._shared:
            self._weights[number].copy_(place.get().detach())
        for number, parameter in self._trained:
            if number not in self._copied:
                parameter.data = self._weights[number]
        self._mark(audited=False)

    def take_frozen(self, part: job_pb2.Part, job_dir: Location) -> None:
        if self.frozen.take(part, job_dir) or not self._frozen_checksums:
            frozen = ((n, p) for n, p in self._parameters.items() if is_frozen(self.tensors[n]))
            self._frozen_checksums = {number: checksum(parameter) for number, parameter in frozen}
            self._mark(audited=False)

    def checksums(self) -> list[int]:
        """They differ if the script has changed any weight, or any table's rows."""
        own = (place for place in self._places if not place.described.state_of)
        return [checksum(place.get()) for place in own] + self.tables.versions()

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
            self._undo_batch()
        self._batches += 1
        if self._batches == self._next_audit:
            self._next_audit *= 2
            self._mark(audited=True)

    def begin_call(self, *, audited: bool) -> None:
        self._restore()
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
        for number, parameter, version, address, values in self._marks:
            if (
                version_of(parameter) != version
                or parameter.data_ptr() != address
                or (values is not None and checksum(parameter) != values)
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
        if self._untrainable:
            self._refuse_untrainable()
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
            present[number] = self._merger.collect(
                place, self._weights[number], self._outgoing[number]
            )
        return Gradients(bytes(present), sparse + self.tables.collect(), lent)

    def clear(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None
        self.tables.clear()

    def release(self) -> None:
        """Give the parameters memory of their own again."""
        if self._weights:
            self._restore()
            for number, parameter in self._trained:
                if number not in self._copied:
                    parameter.data = parameter.data.clone()
            self._pinned.close()
            self._weights, self._outgoing, self._all_outgoing = [], [], torch.empty(0)

    def load(self, weights: Weights) -> None:
        self.tables.load(weights)
        self.frozen.load(weights)
        for _, place in self._shared:
            described, tensor = place.described, place.get()
            if described.state_of:  # it comes with its parameter
                continue
            assign(tensor, from_array(weights.read(described.name), described.dtype))
            if described.HasField("group"):
                self._optimizers.set_state(tensor, *weights.optimizer_state(described))

    def _list_places(self, model: nn.Module) -> list[Place]:
        places = list_tensors(model, self._optimizers)
        self._optimizers.try_classes()
        return places

    def _refuse_untrainable(self) -> None:
        for described, parameter in self._untrainable:
            if parameter.grad is not None:
                raise not_float32(described.name, described.dtype)

    def _group(self, number: int) -> job_pb2.Group:
        return self._optimizers.groups[self.tensors[number].group]

    def _check_only_moved(self, number: int) -> None:
        """A copy may move and keep its values, as in an RNN's flatten_parameters() on a GPU."""
        parameter, name = self._parameters[number], self.tensors[number].name
        if is_frozen(self.tensors[number]):
            if checksum(parameter) != self._frozen_checksums.get(number):
                raise ShoalError(
                    f"The parameter {name!r}, which is in no optimizer, was changed in place during "
                    "the job, and other trainers would not see that. For a teacher that follows the "
                    "model, keep its weights as buffers, with the rule 'last' in buffer_merge."
                )
        elif number not in self._copied or not torch.equal(parameter.cpu(), self._weights[number]):
            raise ShoalError(
                f"The parameter {name!r} was changed in place during the job, which the shards "
                "would undo. Change weights before the job, or through their gradients."
            )
        self._marks = [self._mark_of(number) if m[0] == number else m for m in self._marks]

    def _undo_batch(self) -> None:
        self._restore()

    def _restore(self) -> None:
        """Put back what batches change in the model."""
        for number, place in self._buffers:
            assign(place.get(), self._weights[number])

    def _mark(self, *, audited: bool) -> None:
        self.audited = audited
        self._marks = [self._mark_of(number) for number in self._parameters]

    def _mark_of(self, number: int) -> _Mark:
        parameter = self._parameters[number]
        values = (
            (self._frozen_checksums.get(number) or checksum(parameter)) if self.audited else None
        )
        return number, parameter, version_of(parameter), parameter.data_ptr(), values

    def _initial_runs(self) -> Iterator[Run]:
        yield from self.tables.initial_runs()
        for _, place in self._shared:
            yield Run(place.described.name, WEIGHT, 0, as_array(place.get()).reshape(-1))
            if place.described.HasField("group"):
                yield from self._initial_state(place)

    def _initial_state(self, place: Place) -> Iterator[Run]:
        steps, state = self._optimizers.state_of(place.get())
        for field, values in ({STEP: np.array([steps], np.int64)} | state).items():
            yield Run(place.described.name, field, 0, values.reshape(-1))

    def _views(self, raw: torch.Tensor) -> list[torch.Tensor]:
        layout, views = self._layout, []
        for number, tensor in enumerate(self.tensors):
            start = layout.offsets[number]
            own = raw[start : start + layout.counts[number] * layout.dtypes[number].itemsize]
            # By way of numpy each view gets a storage of its own size, so that saving or copying
            # one tensor does not take all the lanes' memory along.
            values = own.numpy().view(layout.dtypes[number])
            views.append(
                from_array(
                    values if is_frozen(tensor) else values.reshape(tensor.shape), tensor.dtype
                )
            )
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
        """Raise for the first one."""
        for number, _ in self._trained:
            gradient = torch.from_numpy(lent[number]) if number in lent else self._outgoing[number]
            if present[number]:
                self._check_gradient(number, gradient)

    def _check_gradient(self, number: int, gradient: torch.Tensor) -> None:
        """A sum of large but finite gradients can overflow too."""
        if not (math.isfinite(gradient.detach().sum()) or gradient.isfinite().all()):
            self._outgoing[number].zero_()
            raise NonFiniteError(f"the gradient of {self.tensors[number].name!r} is not finite")
