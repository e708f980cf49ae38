"""The trainer's copy of the model under local steps, in which it runs the optimizers itself."""

from collections.abc import Iterator, Mapping

import torch
from torch import clear_autocast_cache, nn

from shoal.checkpoint.parts import Run
from shoal.errors import ShoalError
from shoal.lane.headers import Merge
from shoal.trainer.arrays import assign
from shoal.trainer.model.buffers import check_finite
from shoal.trainer.model.carried_state import CarriedState
from shoal.trainer.model.replica import Gradients, Replica
from shoal.trainer.model.tensors import Place, named_tables
from shoal.trainer.optim.optimizers import Optimizers


class LocalReplica(Replica):
    """The lanes' memory keeps the job's weights and state, from which each round starts."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizers,
        buffer_merge: Mapping[str, Merge],
        batches_per_step: int,
    ) -> None:
        if tables := named_tables(model):
            raise ShoalError(
                f"local_steps cannot train a model with the table {min(tables)!r}, whose rows are only "
                "on the shards. Leave out local_steps, or use torch.nn.Embedding."
            )
        super().__init__(model, optimizers, buffer_merge, batches_per_step)
        self._copied, self._rows_only = dict(self._trained), set()
        self._own_buffers = [place for _, place in self._buffers if not place.described.state_of]
        self._kept: list[torch.Tensor] = []  # those, as the last batch that counts has left them

    def begin_round(self) -> None:
        self._restore()
        self._keep_buffers()

    def collect(self, lend: bool) -> Gradients:
        """Take a local step, which leaves nothing to push yet. Raises NonFiniteError."""
        self._refuse_untrainable()
        for number, parameter in self._trained:
            if (gradient := parameter.grad) is not None:
                values = gradient.coalesce().values() if gradient.is_sparse else gradient
                self._check_gradient(number, values)
        for place, kept in zip(self._own_buffers, self._kept, strict=True):
            check_finite(place, kept)
        self._optimizers.step_here()
        clear_autocast_cache()
        self._keep_buffers()
        self._mark(audited=self.audited)
        return self.nothing

    def end_round(self, lend: bool) -> Gradients:
        """How far each weight has moved takes the place of its gradient. Raises NonFiniteError."""
        self._undo_batch()
        self._carried.store()
        for number, parameter in self._trained:
            moved = self._weights[number].to(parameter.device) - parameter.detach()
            parameter.grad = moved if moved.any() else None
        return super().collect(lend)

    def _list_places(self, model: nn.Module) -> list[Place]:
        places = super()._list_places(model)
        trained = [place for place in places if place.described.HasField("group")]
        for place in trained:
            place.described.unit = 0  # a mean can be taken block by block
        self._carried = CarriedState(self._optimizers, trained)
        return places + self._carried.places

    def _initial_state(self, place: Place) -> Iterator[Run]:
        """It is among the buffers."""
        return iter(())

    def _keep_buffers(self) -> None:
        self._kept = [place.get().detach().clone() for place in self._own_buffers]

    def _undo_batch(self) -> None:
        for place, kept in zip(self._own_buffers, self._kept, strict=True):
            assign(place.get(), kept)

    def _restore(self) -> None:
        super()._restore()
        self._carried.restore()
        for number, parameter in self._trained:
            parameter.data.copy_(self._weights[number])
        clear_autocast_cache()
