"""Merges the states of a stream's metrics, batch by batch, without torch. Pure.

States travel as safetensors. One that torchmetrics merges by a sum, a maximum or a minimum comes
under the name "sum:KEY", "max:KEY" or "min:KEY", and is merged at once. Any other is kept as it is.
"""

from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from shoal.proto import job_pb2

MOST_SCORE_BYTES = 8 << 20  # for one segment. The ledger has them
_FOLDS = {"sum": np.add, "max": np.maximum, "min": np.minimum}
_BYTES_A_NAME = 100


class Scores:
    def __init__(self, stored: job_pb2.Scores) -> None:
        self._states: dict[str, NDArray[Any]] = {}
        self._bytes, self._lost = 0, stored.lost
        self.add(stored.states)

    def add(self, packed: bytes) -> None:
        if not packed or self._lost:
            return
        try:
            states = safetensors.numpy.load(packed)
            for key in sorted(states, key=lambda key: int(key.rpartition(":")[2] or 0)):
                self._add(key, states[key])
        except Exception:  # the step has been applied, and must be finished whatever a trainer sent
            self._lost = True
        if self._lost or self._bytes > MOST_SCORE_BYTES:
            self._states, self._lost = {}, True

    def message(self) -> job_pb2.Scores | None:
        if not (self._states or self._lost):
            return None
        return job_pb2.Scores(states=safetensors.numpy.save(self._states), lost=self._lost)

    def _add(self, key: str, state: NDArray[Any]) -> None:
        fold = _FOLDS.get(key.partition(":")[0])
        if fold and (known := self._states.get(key)) is not None:
            self._lost |= known.shape != state.shape
            self._states[key] = known if self._lost else np.asarray(fold(known, state))
        else:
            self._states[key if fold else f"{key.rpartition(':')[0]}:{len(self._states)}"] = state
            self._bytes += state.nbytes + _BYTES_A_NAME
