"""Warnings of training that runs well, but hardly as it was meant."""

from collections.abc import Iterable

import numpy as np
from torch import nn

from shoal.data.catalog import Catalog
from shoal.process.logs import log
from shoal.proto.job_pb2 import Skip
from shoal.trainer.hooks.state import State
from shoal.trainer.model.tensors import comes_from
from shoal.trainer.optim.schedule import Schedule


class Cautions:
    """Each is given once."""

    def __init__(
        self, model: nn.Module, schedule: Schedule, state: State, known: Iterable[str]
    ) -> None:
        """`known` are those that need no batch."""
        self._known = list(known)
        self._model, self._schedule, self._state = model, schedule, state
        self._mode_checked = self._rate_warned = False
        self._resting_since: int | None = None
        self._skipped_in: int | None = None

    def as_global_zero(self) -> None:
        while self._known:
            log.warning("%s", self._known.pop(0))

    def of_bad_record(self, catalog: Catalog, skip: Skip) -> None:
        """Once a segment, since a stream may never come to the end at which skips are listed."""
        if self._skipped_in != skip.batch.epoch:
            self._skipped_in, name = skip.batch.epoch, catalog.name(np.array([skip.record]))
            log.warning(
                "leaves out %s, and any other that cannot be decoded: %s", name, skip.reason
            )

    def after_batch(self) -> None:
        """Not before it, since a loop may call model.train() itself."""
        if not self._mode_checked:
            self._mode_checked = True
            self._check_mode()
        if not self._schedule.at_rest:
            self._resting_since = None
        elif not self._rate_warned:
            self._check_rest()

    def _check_mode(self) -> None:
        model, kinds = self._model, ("torch.nn.modules.dropout", "torch.nn.modules.batchnorm")
        if not model.training and any(
            not m.training and comes_from(m, *kinds) for m in model.modules()
        ):
            log.warning(
                "the model is trained in eval mode, so its dropout and BatchNorm layers are at rest; "
                "unless that is meant, call model.train() first"
            )

    def _check_rest(self) -> None:
        state = self._state
        if self._resting_since is None:
            self._resting_since = state.step
        if not self._schedule.by_step or state.step + 1 - self._resting_since >= state.epoch_steps:
            self._rate_warned = True
            log.warning(
                "every learning rate is 0 for a whole epoch, in epoch %d; a scheduler that counts "
                "steps needs scheduler_interval='step', and a length that fits the job's",
                state.epoch,
            )
